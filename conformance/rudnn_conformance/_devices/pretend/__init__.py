"""A GPU that only the subject's own code can see, so that launchers written for CUDA run on CPU tensors."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from rudnn import runtime
from rudnn_conformance._devices.pretend import queries, tensors
from rudnn_conformance._devices.pretend.audience import showing

_ANSWERS: dict[Any, Mapping[str, Any]] = {
    torch: tensors.FUNCTIONS,
    torch.Tensor: tensors.ATTRIBUTES,
    torch.nn.Module: tensors.MODULE_METHODS,
    torch.amp: tensors.AMP,
    torch.cuda: queries.CUDA,
    torch.accelerator: queries.ACCELERATOR,
    runtime.StandIn: queries.DRIVER,
}


def pretend_gpu() -> AbstractContextManager[None]:
    """It answers as the target that CPU launches are planned for."""
    return showing(_ANSWERS)
