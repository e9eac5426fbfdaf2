"""The conditions that a subject runs under, restored afterwards."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def torch_conditions(like: torch.Tensor, tf32: bool) -> Iterator[None]:
    """Gradients are on, warnings are off, new tensors are `like` this one, and products keep their precision."""
    with (
        warnings.catch_warnings(action="ignore"),
        torch.enable_grad(),
        tensor_defaults(like.device, like.dtype),
        pinned_tf32(tf32),
        float32_reductions(),
    ):
        yield


@contextmanager
def tensor_defaults(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """What new tensors get when nothing is asked for. A kernel's module may well have changed it on import."""
    before = torch.empty(0)
    torch.set_default_dtype(dtype)
    try:
        with nullcontext() if device == before.device else device:  # the latter slows every torch call
            yield
    finally:
        torch.set_default_dtype(before.dtype)


@contextmanager
def pinned_tf32(allowed: bool) -> Iterator[None]:
    """Pin torch's two TF32 flags, whose defaults differ from each other."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Read through the newer names, which never raise; write through the older, which keep both in step.
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@contextmanager
def float32_reductions() -> Iterator[None]:
    """By default cuBLAS may add the partial sums of a half-precision product in half, which no class allows."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction = before


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed torch's generators, unless `seed` is None."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else [], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
        yield
