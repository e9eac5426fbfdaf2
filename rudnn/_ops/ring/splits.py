"""Which tokens each rank holds, and so which of its queries see which of another rank's keys.

Contiguous, 3 ranks hold a sequence as 0 1 2. Zigzag, they hold it as 0 1 2 2 1 0: an early and a late chunk each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rudnn._ops.attention.checks import require_count, require_shape

_ALL = slice(None)


class Block(NamedTuple):
    """The scores of one rank's queries with one rank's keys that are not all hidden."""

    rows: slice = _ALL
    keys: slice = _ALL
    causal: bool = False


def visible_block(rank: int, source: int, length: int, causal: bool, split: str | None) -> Block | None:
    """`source` owns the keys. Zigzag, every block of two different ranks is half of their scores."""
    if not causal or source == rank:  # a rank's own tokens are in order, whatever the split
        return Block(causal=causal)
    early = _early_tokens(length, split)
    if source < rank:
        return Block(keys=slice(early))
    return Block(rows=slice(early, None)) if early < length else None


def split_sequence(whole: Tensor, ranks: int, *, split: str, dim: int = -2) -> tuple[Tensor, ...]:
    """Each rank's part of a tensor whose axis `dim` runs along the whole sequence, for `ring_attention`.

    `split` is "zigzag" or "contiguous". The parts are copies, through which gradients flow.
    """
    require_split(split)
    _require_axis("whole", whole, dim)
    require_count("ranks", ranks)
    if ranks == 0 or whole.shape[dim] % ranks:
        raise ValueError(f"the sequence's length must be a multiple of ranks, got {whole.shape[dim]} and {ranks}")
    length = whole.shape[dim] // ranks
    early = _early_tokens(length, split)
    chunks = whole.split([early] * ranks + [length - early] * ranks, dim)
    return tuple(torch.cat([chunks[rank], chunks[-1 - rank]], dim) for rank in range(ranks))


def join_sequence(parts: Sequence[Tensor], *, split: str, dim: int = -2) -> Tensor:
    """The whole sequence from every rank's part, in the order of the ranks. It undoes `split_sequence`."""
    require_split(split)
    if not isinstance(parts, Sequence) or not parts:
        raise TypeError(f"parts must be a sequence with a tensor for each rank, got {type(parts).__name__}")
    for rank, part in enumerate(parts):
        _require_axis(f"parts[{rank}]", part, dim)
        require_shape(f"parts[{rank}]", part, tuple(parts[0].shape))
    length = parts[0].shape[dim]
    early = _early_tokens(length, split)
    firsts, lasts = zip(*(part.split([early, length - early], dim) for part in parts), strict=True)
    return torch.cat([*firsts, *lasts[::-1]], dim)


def require_split(split: Any) -> None:
    if split not in ("zigzag", "contiguous"):
        raise ValueError(
            "split must say how the sequence is shared among the ranks: 'zigzag', which balances causal work, "
            f"or 'contiguous' (see rudnn.split_sequence); got {split!r}"
        )


def _early_tokens(length: int, split: str | None) -> int:
    """How many of a rank's tokens are in its first chunk."""
    return (length + 1) // 2 if split == "zigzag" else length


def _require_axis(name: str, tensor: Any, dim: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not isinstance(dim, int) or not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(
            f"dim must be the sequence's axis in {name}, whose shape is {tuple(tensor.shape)}; got {dim!r}"
        )
