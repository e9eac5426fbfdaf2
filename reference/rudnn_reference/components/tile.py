"""A two-dimensional tile of values, with its products and row operations."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rudnn_reference._ball import Ball, accumulate
from rudnn_reference._ops.products import cast
from rudnn_reference._precision import Precision
from rudnn_reference.components.layout import EveryPosition, Position
from rudnn_reference.components.softmax import RowWise, SoftmaxState


class TileKind:
    """How a tile accumulates a product. One bound holds for every order of the sum; only MMA may use TF32."""

    AUTO = "auto"
    MMA = "mma"
    REGISTER = "register"
    PLANE_VEC = "plane_vec"
    INTERLEAVED = "interleaved"


@dataclass(frozen=True)
class Tile:
    """`values.mid` is exact, and a correct tile of type `dtype` lies within `values.rad` of it."""

    values: Ball
    kind: str
    dtype: torch.dtype

    @staticmethod
    def new(values: Tensor, kind: str = TileKind.AUTO) -> Tile:
        return Tile(Ball.exact(values.cpu()), kind, values.dtype)

    @staticmethod
    def zeros(rows: int, cols: int, dtype: torch.dtype, kind: str = TileKind.AUTO) -> Tile:
        return Tile.new(torch.zeros(rows, cols, dtype=dtype), kind)

    def fill(self, value: float) -> Tile:
        return self._holding(Ball.exact(torch.full(self.values.shape, float(value))))

    def fill_zero(self) -> Tile:
        return self.fill(0)

    def transposed(self) -> Tile:
        return replace(self, values=self.values.mT)

    def to(self, dtype: torch.dtype) -> Tile:
        return self if dtype == self.dtype else replace(self, dtype=dtype)._holding(self.values)

    def mma(self, lhs: Tile, rhs: Tile) -> Tile:
        """This float32 tile plus lhs · rhs."""
        if self.kind == TileKind.PLANE_VEC and self.values.shape[0] != 1:
            raise ValueError(f"a PLANE_VEC tile has one row, got {self.values.shape[0]}")
        precision = Precision(tf32=self.kind == TileKind.MMA)
        left, right = (
            precision.operand(tile.values, tile.dtype) if tile.dtype == torch.float32 else tile.values
            for tile in (lhs, rhs)
        )
        return replace(self, values=accumulate(torch.matmul, left, right, terms=left.shape[1], start=self.values))

    def row_max(self, base: RowWise) -> RowWise:
        every = Ball.cat([base.values[:, None], self.values], 1)
        largest = every.mid.amax(1)
        # No entry can overtake by more than its own error, and the leader can fall back by no more than its own.
        lead = (every.mid - largest[:, None]).nan_to_num(nan=0, neginf=-math.inf)
        moved = (lead + every.rad).amax(1)
        return RowWise(Ball(largest, moved, moved.square() / 3))

    def row_sum(self) -> RowWise:
        return RowWise(self.values.sum(1))

    def exp_diff(self, row_values: RowWise, unit: float = 1.0) -> Tile:
        """exp(unit · (X − row value)) in float32, and 0 for a row with nothing visible."""
        shift = row_values.values[:, None]
        return Tile(((self.values - shift) * unit).exp().where(shift.mid != -math.inf), self.kind, torch.float32)

    def mul(self, factor: float | Tile) -> Tile:
        """X · factor, in this tile's type. The factor is a number, or a tile that multiplies cell by cell."""
        return self._holding(self.values * (factor.values if isinstance(factor, Tile) else factor))

    def rowwise_scale(self, scale: RowWise) -> Tile:
        return self._holding(self.values * scale.values[:, None])

    def scale_mul(self, scale: RowWise) -> Tile:
        return self.rowwise_scale(RowWise(self._holding(scale.values).values))

    def scale_div(self, divisor: RowWise) -> Tile:
        """X / divisor, and 0 where that is 0."""
        by_row = divisor.values[:, None]
        return self._holding((self.values / by_row).where(by_row.mid != 0))

    def scale_and_mask(self, scale: float | None, mask: Any) -> Tile:
        """X · scale, and −inf where `mask` hides. Either may be None."""
        tile = self if scale is None else self.mul(scale)
        if mask is None:
            return tile
        hidden = mask.should_mask(EveryPosition.new(*self.values.shape))
        return replace(tile, values=tile.values.where(~hidden, -math.inf))

    def softmax(
        self, mask: Any, state: SoftmaxState, factor: float | None, dtype: torch.dtype = torch.float32
    ) -> tuple[Tile, SoftmaxState, RowWise]:
        """One online step. Gives the weights as `dtype`, not normalised; the new state; and the old sums' factor."""
        scores = self.to(torch.float32).scale_and_mask(factor, mask)
        maximum = scores.row_max(state.maximum)
        weights = scores.exp_diff(maximum, state.unit)
        alpha = state.rescale(maximum)
        total = RowWise(alpha.values * state.total.values + weights.row_sum().values)
        return weights.to(dtype), SoftmaxState(maximum, total, state.unit), alpha

    def copy_from(self, source: Any, ident: str, m: int, n: int, k: int) -> Tile:
        """`source` in this tile's type: m × k for "lhs", k × n for "rhs", m × n for "acc" and "out".

        The source is a tile, anything with `load_tile`, or None for zeros.
        """
        shapes = {"lhs": (m, k), "rhs": (k, n), "acc": (m, n), "out": (m, n)}
        if ident not in shapes:
            raise ValueError(f"ident must be one of {', '.join(shapes)}, got {ident!r}")
        if source is None:
            source = Tile.zeros(*shapes[ident], self.dtype)
        elif not isinstance(source, Tile):
            source = source.load_tile(0, 0, *shapes[ident])
        if source.values.shape != shapes[ident]:
            raise ValueError(f"the source of {ident!r} must be {shapes[ident]}, got {tuple(source.values.shape)}")
        return replace(source.to(self.dtype), kind=self.kind)

    def load_mask_from_strided_tile(self, source: Any) -> Tile:
        """1 where `source` is nonzero, and 0 elsewhere."""
        data = source.load_tile(0, 0, *self.values.shape)
        return replace(self, values=Ball.exact(data.values.mid != 0))

    def should_mask(self, local_pos: Position) -> Tensor:
        return self.values.mid[local_pos[0], local_pos[1]] != 0

    def write_results(self, destination: Any, row: int = 0, col: int = 0) -> None:
        """Cast and store the exact values, without normalising, to anything with `store_tile`."""
        destination.store_tile(row, col, self)

    def _holding(self, values: Ball) -> Tile:
        """A tile of this type and kind, with `values` as a float32 step left them."""
        if not self.dtype.is_floating_point:
            return replace(self, values=Ball.exact(values.mid.to(self.dtype)))
        return replace(self, values=values if self.dtype == torch.float32 else cast(values, self.dtype))
