"""Tensors that must not get a descriptor, although their layout permits one."""

import torch

from rudnn.runtime.targets import target_of

_SMALL_BYTES = 128 << 10


def trips_driver(tensor: torch.Tensor) -> bool:
    """Whether the driver may misconfigure this tensor's descriptor, so that a copy faults now and then.

    On Blackwell it does so for tensors under 128 KiB that have gaps or overlap themselves (Triton's issue 10442).
    Triton 3.6 does not mend such a descriptor, and 3.8 does only up to CUDA 13.1, so we avoid them with every version.
    """
    if not target_of(tensor.device).is_blackwell:
        return False
    # A descriptor has only one index along a broadcast axis.
    axes = sorted((step, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step and size > 1)
    span, is_dense = 1, True
    for stride, size in axes:
        is_dense &= stride == span
        span += stride * (size - 1)
    # Triton compares the offset of the last element, not the end of it.
    return not is_dense and (span - 1) * tensor.element_size() < _SMALL_BYTES
