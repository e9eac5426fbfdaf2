"""The model of attention over a sequence that is split among ranks: one call on the whole, with that call's bound."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rudnn_reference._ball import Ball
from rudnn_reference._ops.attention import attention

Parts = Sequence[Tensor] | Tensor


def ring_attention(
    q: Parts,
    k: Parts,
    v: Parts,
    *,
    split: str | None = None,
    grad_out: Parts | None = None,
    grad_lse: Parts | None = None,
    **options: Any,
) -> dict[str, Ball]:
    """In place of a group, each tensor holds every rank's part along a new first axis. So does each result."""
    if split not in ("zigzag", "contiguous") and (split is not None or options.get("causal")):
        raise ValueError(f"split got {split!r}; accepted are 'zigzag' and 'contiguous'")
    given = {"q": q, "k": k, "v": v, "grad_out": grad_out, "grad_lse": grad_lse}
    whole: dict[str, Any] = {name: _joined(parts, split) for name, parts in given.items() if parts is not None}
    results = attention(**whole, **options)
    return {name: ball.map(partial(_parted, len(q), split)) for name, ball in results.items()}


def ring_positions(ranks: int, length: int, split: str | None) -> Tensor:
    """(ranks, length): where in the whole sequence each token of each rank is.

    Zigzag, a rank's first half is counted from the start of the sequence, and the rest back from its end.
    """
    rank, token = torch.arange(ranks)[:, None], torch.arange(length)
    late = length // 2 if split == "zigzag" else 0
    from_end = ranks * length - rank * late - (length - token)
    return torch.where(token < length - late, rank * (length - late) + token, from_end)


def _joined(parts: Parts, split: str | None) -> Tensor:
    by_rank = torch.cat(list(parts), 2)
    return by_rank[:, :, ring_positions(len(parts), parts[0].shape[2], split).flatten().argsort()]


def _parted(ranks: int, split: str | None, whole: Tensor) -> Tensor:
    return whole[:, :, ring_positions(ranks, whole.shape[2] // ranks, split)].movedim(2, 0)
