"""A custom operator runs the kernel that it has for CUDA. Its fallback for the CPU is not what a GPU would run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TORCHS_OWN = ("aten/", "_native/", "fsdp/", "symm_mem/", "_inductor_test/")


@contextmanager
def cuda_kernels_on_the_cpu() -> Iterator[None]:
    """Only those that were registered from Python: a native kernel needs a real GPU."""
    keys = [key for key in torch.library._impls if key.endswith("/CUDA") and not key.startswith(_TORCHS_OWN)]
    libraries = []
    try:
        for key in keys:
            namespace, name, _ = key.split("/")
            kernel = torch.library.get_kernel(f"{namespace}::{name}", "CUDA")
            libraries.append(library := torch.library.Library(namespace, "IMPL"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(name, kernel.call_boxed, "CPU", with_keyset=True, allow_override=True)
        yield
    finally:
        for library in libraries:
            library._destroy()
