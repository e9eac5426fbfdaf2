"""The values of q, k, v and the upstream gradient: those of real models, and those that single out a fault.

Tensors are float64 and of rank 4. Score regimes assume a scale of 1/√D; `queries_and_keys` allows for another.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.attention.cases import AttentionCase, Shape

Pair = tuple[Tensor, Tensor]
Regime = Callable[[Tensor, Tensor, Values, AttentionCase], Pair]  # reshapes standard normal q and k


def queries_and_keys(case: AttentionCase, values: Values, q_shape: Shape, k_shape: Shape) -> Pair:
    q, k = values.normal("q", q_shape), values.normal("k", k_shape)
    if not q.numel() or not k.numel():
        return q, k
    q, k = SCORES[case.scores](q, k, values, case)
    if case.scale and case.scores not in RAW_SCORES:
        q = q / (abs(case.scale) * math.sqrt(case.head_size))
    return q, k


def _times(q_factor: float) -> Regime:
    return lambda q, k, values, case: (q * q_factor, k)


def _planted(q: Tensor, k: Tensor, per_query: Tensor | float, per_key: Tensor | float) -> Pair:
    """Add per_query · per_key to the scores, through the last channel."""
    root = q.shape[-1] ** 0.25
    q[..., -1], k[..., -1] = per_query * root, per_key * root
    return q, k


def _channels(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """Each query reads one channel, every other one the last. No terms cancel, so the bound is at its tightest."""
    size = q.shape[-1]
    channel = values.integers("channel", q.shape[:-1], 0, size - 1)
    channel[..., ::2] = size - 1
    strength = q.sign() * (0.5 + q.abs() / 2) * math.sqrt(size)
    return strength * (torch.arange(size) == channel[..., None]), k


def _zero_rows(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """A key of zeros is a key like any other, not padding."""
    q[..., -1:, :], k[..., -2:, :], k[..., ::5, :] = 0, 0, 0
    return q, k


def _needle(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """Each query points at one key: the last, its own or a neighbour, the first, or one by a tile's edge."""
    rows, count = torch.arange(q.shape[-2]), k.shape[-2]
    own = rows + (count - len(rows) if case.align == "lower_right" else 0)
    anywhere = values.integers("needle", rows.shape, 0, count - 1)
    targets = torch.stack([rows * 0 + count - 1, own + 1, own, rows * 0, anywhere // 16 * 16, anywhere | 15, anywhere])
    aimed = k[:, :, targets[rows % len(targets), rows].clamp(0, count - 1)].repeat_interleave(case.group, 1)
    return aimed * (math.log(count) + 2) * math.sqrt(q.shape[-1]) / aimed.square().sum(-1, keepdim=True).clamp(min=1), k


def _offset_keys(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """A few channels of K have means of up to 16, as in SmolLM2."""
    means = (2 * values.uniform("means", (1, k.shape[1], 1, k.shape[-1])) - 1) ** 9 * 16
    means[..., -1] = 16
    return q, k + means


def _sink(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """The first key takes over half of the weight."""
    return _planted(q, k, 2.0, (torch.arange(k.shape[-2]) == 0) * (math.log(k.shape[-2]) + 2) / 2)


def _levels(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """Rows lie at levels from −130 to 130, so that exp under- or overflows unless each row's own maximum is used."""
    levels = torch.tensor([10.0, -10.0, 0.0, 7.0, -7.0], dtype=torch.float64)
    return _planted(q, k, levels[_numbered(q) % len(levels)], 13.0)


def _rising(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """The maximum grows a little with every key in even rows, and falls in odd ones."""
    climb = min(k.shape[-2] / 8, 30)
    return _planted(q / 2, k, 1.0 - 2 * (_numbered(q) % 2), torch.linspace(0, climb, k.shape[-2]))


def _cliff(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """Part way along the keys, scores step up or down: by 12, past float16's range as a weight, or by 120."""
    steps = torch.tensor([12.0, -12.0, 1.2, -1.2], dtype=torch.float64)
    edge = (k.shape[-2] * (0.5 + values.uniform("edge", (1,)) / 2)).floor()
    return _planted(q, k, steps[_numbered(q) % len(steps)], (torch.arange(k.shape[-2]) >= edge) * 10.0)


def _stray_rows(late: bool) -> Regime:
    """Most rows give no weight to the `late` keys, or else to the early ones. One row in 16 gives weight only to them.

    That row is not the first, the middle or the last of a tile, so no other row can speak for it.
    """

    def regime(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
        keys, root = torch.arange(k.shape[-2]), q.shape[-1] ** 0.25
        stray = _numbered(q) % 16 == 2
        shunned = keys >= len(keys) // 3 if late else keys < len(keys) * 7 // 8
        # The scores that matter stay near 0, where bounds are tight. The others lie 120 below.
        q[..., 0], k[..., 0] = stray * 8.0 * root, ~shunned * -15.0 * root
        return _planted(q, k, ~stray * 8.0, shunned * -15.0)

    return regime


def _unbalanced(sign: int) -> Regime:
    def regime(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
        factor = 2.0 ** (sign * (7 if case.dtype == "float16" else 40))
        return q * factor, k / factor

    return regime


def _powers(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """Scores far below, or above, any sentinel. As distinct powers of two they survive every rounding. Up to 8 keys."""
    if case.scores == "far powers":
        exponents, least = torch.tensor([15, 9, 12, 15, 3]), 8
    else:
        exponents, least = torch.tensor([8, 7, 3] if case.dtype == "float16" else [119, 20, 45, 70, 105, 33, 14]), 0
    row = _numbered(q) // 3
    order = values.uniform("order", k.shape[:-1]).argsort(-1) + max(0, 8 - k.shape[-2])
    q, k = q * 0, k * 0
    q[..., -1] = torch.where(_numbered(q) % 3 == 2, 1, -1) * 2.0 ** exponents[row % len(exponents)].double()
    k[..., -1] = 2.0 ** (least + order.clamp(max=7).double())
    return q, k


def _past_float16(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """q·k is about ±70,000 before it is scaled."""
    q[..., -1], k[..., -1] = 264.0 - 528 * (_numbered(q) % 2), 264.0
    return q, k


def _huge(q: Tensor, k: Tensor, values: Values, case: AttentionCase) -> Pair:
    """Irregular scores of 1e9 to 1e12, whose product with the scale is not a float32."""
    return q * 10 ** (4 + 3 * values.uniform("decades", (*q.shape[:-1], 1))), k * 1e5


def _numbered(q: Tensor) -> Tensor:
    return torch.arange(q.shape[:-1].numel()).reshape(q.shape[:-1])


SCORES: dict[str, Regime] = {
    "normal": _times(1),
    "channels": _channels,
    "flat": _times(0),
    "gentle": _times(0.25),
    "peaked": _times(5),
    "steep": _times(20),
    "in the thousands": _times(600),
    "zero rows": _zero_rows,
    "needle": _needle,
    "offset keys": _offset_keys,
    "sink": _sink,
    "below zero": lambda q, k, values, case: _planted(q / 4, k, -2.0, 3.0),
    "all negative": lambda q, k, values, case: _planted(q, k, -10.0, 12.0),
    "levels": _levels,
    "rising": _rising,
    "cliff": _cliff,
    "a few rows look late": _stray_rows(late=True),
    "a few rows look early": _stray_rows(late=False),
    "large q": _unbalanced(1),
    "large k": _unbalanced(-1),
    "powers": _powers,
    "far powers": _powers,
    "past float16": _past_float16,
    "huge": _huge,
}
RAW_SCORES = ("powers", "far powers", "past float16")  # these fix q·k itself, whatever the scale
# In these, rows differ in kind, in a cycle of up to 24.
BY_ROW = (*RAW_SCORES, "levels", "rising", "cliff", "huge", "a few rows look late", "a few rows look early")


def value_rows(regime: str, name: str, case: AttentionCase, values: Values, shape: Shape) -> Tensor:
    """V, or the upstream gradient."""
    *leading, rows, width = shape
    if regime in ("identity", "edges"):
        # Each output element then holds a few weights and nothing else. The factor tells heads and items apart.
        factors = 1 + torch.arange(math.prod(leading), dtype=torch.float64).reshape(*leading, 1, 1) % 13 / 4
        channels = torch.arange(rows) % width if regime == "identity" else _edge_channels(case, rows, width)
        return factors * (channels[:, None] == torch.arange(width))
    if regime == "ones":
        return torch.ones(shape, dtype=torch.float64)
    normal = values.normal(name, shape)
    if regime == "offset":
        return normal + 1 + values.uniform(f"{name} means", (*leading, 1, width))
    if regime == "echo":  # V follows K, or the upstream gradient Q, so that the terms of dQ or dK share a sign
        return values.normal("k" if name == "v" else "q", shape) + normal / 2
    if regime == "outliers":
        return normal * 2.0 ** values.integers(f"{name} exponents", (*leading, rows, 1), -6, 4).double()
    if regime == "largest":
        return (1 + values.uniform(name, shape)) * largest_value(case)
    exponents = {"normal": (0, 0), "large": (5, 40), "tiny": (-13, -70)}
    return normal * 2.0 ** exponents[regime][case.dtype != "float16"]


def _edge_channels(case: AttentionCase, keys: int, width: int) -> Tensor:
    """In a long row one key is lost among the many of its channel. So each of the last keys gets a channel to itself.

    The other half of the channels go to the keys at which the last queries' window begins, or else to all other keys.
    """
    back, half = torch.arange(keys).flip(0), (width + 1) // 2
    others = half + back % max(1, width - half)
    if case.window and (left := case.window[0]) is not None:
        others = others.where((left - 1 <= back) & (back < left - 1 + width - half), -1)
    return back.where(back < half, others)


def largest_value(case: AttentionCase) -> float:
    """A few of these overflow a float16 sum. The other types leave room for an unnormalised float32 sum."""
    return 2.0**14 if case.dtype == "float16" else 2.0**100
