"""The values of softmax's input and mask. Here a row lies along the last axis."""

import math

import torch
from torch import Tensor

from rudnn_conformance._cases.values import Values

REGIMES = (
    "normal",
    "equal",
    "wide",  # as logits over a vocabulary
    "offset",  # exp overflows unless the maximum is subtracted
    "all negative",  # and underflows, and a padding of zeros would win
    "below any sentinel",  # under −1e4, −6e4 or −1e9, as far as the type goes
    "rows apart",  # the maximum of one row is no use to another
    "peak first",
    "peak last",
    "rising",  # the maximum grows from tile to tile
    "falling",
    "lowest",  # rows that hold finfo.min everywhere, or in some places
    "huge",  # irregular values up to the type's limits, of both signs
    "tiny",
)
PATTERNS = ("some", "front", "back", "all but one", "whole rows")  # of hidden entries


def scores(regime: str, shape: tuple[int, ...], dtype: torch.dtype, values: Values) -> Tensor:
    x, info = values.normal("x", shape), torch.finfo(dtype)
    each_row = values.uniform("rows", (*shape[:-1], 1))
    position = torch.arange(shape[-1], dtype=torch.float64)
    match regime:
        case "equal":
            return (each_row * 20 - 10).expand(shape)
        case "wide":
            return x * 12
        case "offset":
            return x + 100
        case "all negative":
            return x - 120
        case "below any sentinel":
            return max(info.min * 0.95, -1e30) * (1 + x.abs().floor().clamp(max=3) / 64)
        case "rows apart":
            return x + (each_row - 0.5) * 1000
        case "peak first" | "peak last":
            return x + (position == (0 if regime == "peak first" else shape[-1] - 1)) * (4 + 120 * each_row**4)
        case "rising" | "falling":
            steps = (position * 8 / max(shape[-1], 1)).floor() * (1 + 30 * each_row**4)
            return x + (steps if regime == "rising" else -steps)
        case "lowest":
            return x.masked_fill((each_row < 0.5) | values.booleans("lowest", shape), info.min)
        case "huge":
            return (x / 4).clamp(-1, 1) * info.max ** (0.25 + each_row).clamp(max=1)
        case "tiny":
            return x * info.tiny
    return x


def visible(pattern: str, shape: tuple[int, ...], values: Values) -> Tensor:
    """True keeps. Only "whole rows" leaves a row with nothing."""
    length, each_row = shape[-1], values.uniform("kept", (*shape[:-1], 1))
    position, chosen = torch.arange(length), (each_row * length).long()
    match pattern:
        case "front":  # long enough to hide whole tiles
            return position >= length - 1 - chosen // 4
        case "back":
            return position <= chosen // 4
        case "all but one":
            return position == chosen
    some = values.booleans("some", shape) | (position == chosen)
    if pattern == "whole rows":
        return some & (torch.arange(math.prod(shape[:-1])) % 2 == 1).reshape(*shape[:-1], 1)
    return some
