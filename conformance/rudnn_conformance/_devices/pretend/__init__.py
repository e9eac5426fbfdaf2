"""A GPU that only the subject's own code can see, so that launchers written for CUDA run on CPU tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import triton.testing

from rudnn import runtime
from rudnn_conformance._devices.pretend import queries, tensors
from rudnn_conformance._devices.pretend.audience import showing
from rudnn_conformance._devices.pretend.operators import cuda_kernels_on_the_cpu

_ANSWERS: dict[Any, Mapping[str, Any]] = {
    torch: tensors.FUNCTIONS,
    torch.Tensor: tensors.ATTRIBUTES,
    torch.nn.Module: tensors.MODULE_METHODS,
    torch.amp: tensors.AMP,
    torch.cuda: queries.CUDA,
    torch.accelerator: queries.ACCELERATOR,
    triton.testing: queries.TESTING,
    triton.testing.Mark: queries.BENCHMARK,
    runtime.StandIn: queries.DRIVER,
}


@contextmanager
def pretend_gpu() -> Iterator[None]:
    """It answers as the target that CPU launches are planned for."""
    with cuda_kernels_on_the_cpu(), showing(_ANSWERS):
        yield
