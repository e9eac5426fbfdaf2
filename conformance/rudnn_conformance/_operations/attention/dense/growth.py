"""Decoding from a cache that grows between calls. A function that keeps a copy of it must notice each change."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rudnn_conformance._judging.call import Call, Results
from rudnn_conformance.suite import Trial

# For each call: how many keys the cache is short of full, and how many of its last keys are new. None is all.
_STEPS = (
    (80, None),
    (79, 1),  # one token after another
    (78, 1),
    (8, 70),  # a chunk, past the edge of a tile
    (7, None),  # beams change places
    (5, 6),  # a draft is taken back, and a longer one follows
    (6, None),  # a shorter request takes the cache over
    (0, 6),
)


def grow(trial: Trial, call: Call, got: Results, another: Callable[[], Call], *, in_place: bool) -> None:
    """The keys are the start of one buffer if `in_place`, and else a new tensor in each call, as from torch.cat."""
    q, k, v = call.arguments
    caches = [
        trial.place(f"{name} cache", torch.full(tensor.shape, math.nan, dtype=tensor.dtype), writable=True)
        for name, tensor in (("k", k), ("v", v))
    ]
    for step, (short, new) in enumerate(_STEPS):
        length = max(1, k.shape[-2] - short)
        first_new = max(0, length - (new or length))
        for name, cache in zip("kv", caches, strict=True):
            fresh = cache[..., first_new:length, :]
            fresh.copy_(trial.values.normal(f"{name} of step {step}", fresh.shape))
        keys, values = (cache[..., :length, :] for cache in caches)
        if not in_place:
            keys, values = (part.clone(memory_format=torch.contiguous_format) for part in (keys, values))
        aimed = _aimed_queries(keys, (length - 1, first_new, (first_new + length) // 2, first_new // 2), q.shape)
        later = replace(call, arguments=(aimed, keys, values), leaves={}, upstream={})
        later.hold(trial, later.forward(trial, tracked=False), check="law")


def _aimed_queries(keys: Tensor, targets: tuple[int, ...], shape: torch.Size) -> Tensor:
    """Each query gives most of its weight to one of `targets`, so that a single stale key or value shows."""
    turns = torch.arange(shape[:-1].numel()).reshape(*shape[:-1], 1) % len(targets)
    for_each_head = keys.float().repeat_interleave(shape[1] // keys.shape[1], 1)
    aimed = for_each_head.gather(2, torch.tensor(targets)[turns].expand(shape).to(keys.device))
    strength = (math.log(keys.shape[2]) + 2) * math.sqrt(shape[-1])
    return (aimed * strength / aimed.square().sum(-1, keepdim=True).clamp(min=1)).to(keys.dtype)
