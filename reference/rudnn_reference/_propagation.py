"""How errors that are already there pass through an exact step. Arguments are the parts of a ball."""

import math
from collections.abc import Callable

from torch import Tensor

from rudnn_reference._allowances import FLUSH

# A function's slope is taken over this many σ, so that it also holds where the function bends.
_SIGMAS = 3


def errors_after(
    function: Callable[[Tensor], Tensor],
    mid: Tensor,
    rad: Tensor,
    var: Tensor,
    drift: float,
    growth: float,
    from_zero: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mid`, `rad` and `var` after a function that moves furthest at an end of each ball, as monotonic ones do.

    growth: the caller multiplies `drift` by this. Where the function makes more of it, the rest goes into `var`.
    from_zero: the function takes no negative numbers, and a GPU reads a subnormal as zero.
    """
    value = function(mid)

    def moved(distance: Tensor) -> Tensor:
        low = mid - distance
        low = low.where(low >= FLUSH, 0) if from_zero else low
        furthest = (function(low) - value).abs().maximum((function(mid + distance) - value).abs())
        return furthest.where(value.isfinite() & mid.isfinite(), 0)

    lean = (moved(drift * mid.abs()) - growth * drift * value.abs().nan_to_num(0, 0)).clamp(min=0)
    scatter = moved(_SIGMAS * var.nan_to_num(math.inf, math.inf).sqrt()) / _SIGMAS
    return value, moved(rad), scatter.square() + lean.square()


def errors_of_largest(
    mid: Tensor, rad: Tensor, var: Tensor, dim: int | tuple[int, ...], keepdim: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`mid`, `rad` and `var` of the largest element along `dim`."""
    largest = mid.amax(dim, keepdim=True)
    reach = (rad - (largest - mid)).where(largest.isfinite(), 0)  # how far past the largest each element may get
    return mid.amax(dim, keepdim), reach.amax(dim, keepdim), var.where(reach > 0, 0).amax(dim, keepdim)


def require_rearranged(rad: Tensor, moved: Tensor) -> None:
    """Refuse radii that no rearrangement of `rad` can give, since they could let a wrong result pass."""
    if not moved.numel():
        return
    least, most = float(moved.min()), float(moved.max())
    if least < 0 or (most > 0 and not (rad.numel() and (rad >= most).any())):
        raise ValueError("Ball.map may only move elements or pad with zeros; to compute, use the ball's own operators")
