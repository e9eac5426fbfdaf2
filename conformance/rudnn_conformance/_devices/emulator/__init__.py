"""Runs the PTX that Triton compiles for an A100 or an H100 on CPU tensors, and looks for faults on the way."""

from rudnn_conformance._devices.emulator.driver import Emulation, emulating
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError

__all__ = ["Emulation", "KernelFaultError", "NotEmulatedError", "emulating"]
