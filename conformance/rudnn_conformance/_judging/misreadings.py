"""A read outside a tensor leaves no result to diagnose, but its offset may fit a known mix-up of strides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from rudnn.runtime import OutOfBoundsError
from rudnn_conformance._judging.verdict import Mismatch, Suspects

Reads = Sequence[tuple[torch.Tensor, tuple[int, ...]]]  # tensors, each with the strides that a mistake reads it with


def offsets_of(shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    offsets = torch.tensor(0)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size)
    return offsets


def diagnosed(mismatch: Mismatch, stray: OutOfBoundsError, mistakes: Mapping[str, Reads]) -> Mismatch:
    """Its hints are the mistakes that would read at the stray offset of that tensor."""
    tried, fitting = [], []
    for sentence, reads in mistakes.items():
        for tensor, strides in reads:
            if tensor.data_ptr() == stray.start:
                tried.append(sentence)
                fitting += [sentence] * bool((offsets_of(tensor.shape, strides) == stray.offset).any())
                break
    return replace(mismatch, hints=tuple(fitting), suspects=Suspects(tuple(tried), tuple(fitting)))
