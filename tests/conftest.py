"""Tests take torch's results as correct, so they get the same torch kernels on every CPU."""

from rudnn_conformance._faults.cpu_kernels import pin_cpu_kernels

pin_cpu_kernels()
