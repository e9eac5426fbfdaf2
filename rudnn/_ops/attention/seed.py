"""Dropout's seed, drawn so that the backward pass gets the forward pass's even when torch.compile recomputes."""

from functools import partial
from typing import Any

import torch
import torch._functorch.config as partitioner
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from rudnn.runtime import Placeholder


def draw_seed(like: Tensor) -> Tensor:
    """Drawn on the device by torch, the seed follows its generator through checkpointing and CUDA graphs.

    Under an activation memory budget, the compiler may draw it again in the backward pass, so it is marked to be saved.
    A budget of 0 saves nothing, marked or not. There a checkpoint makes the compiler restore the generator first.
    """
    if isinstance(like, Placeholder):  # the same draw as the next, in a form that a recipe can hold
        return like.new_empty(1, dtype=torch.int64).random_(0, 2**62)
    device = like.device
    if not torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled() or _saves_activations():
        return torch.randint(2**62, (1,), device=device)
    blank = torch.empty(1, dtype=torch.int64, device=device)
    if _memory_budget() == 0:
        return checkpoint(_random_like, blank, use_reentrant=False)
    return checkpoint(_random_like, blank, use_reentrant=False, context_fn=_SAVING)


def _random_like(blank: Tensor) -> Tensor:
    # Inductor would replace `randint` with a draw of its own, which has lost the mark.
    return torch.ops.aten.random.to(blank, 2**62)


def _must_save(*_: Any, **__: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


_SAVING = partial(create_selective_checkpoint_contexts, _must_save)


@torch.compiler.assume_constant_result
def _saves_activations() -> bool:
    return _memory_budget() == 1 and not partitioner.aggressive_recomputation


@torch.compiler.assume_constant_result
def _memory_budget() -> float:
    """That of `torch.autograd.graph.region_activation_memory_budget`, or else the global one."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    return annotations.get("_region_activation_memory_budget", partitioner.activation_memory_budget)
