"""Turns a call and a plan into the arguments that every attention kernel takes."""

from typing import Any

import torch
from torch import Tensor

from rudnn._ops.attention.call import Call
from rudnn._ops.attention.plans import Problem
from rudnn._ops.attention.prepared import BLOCK, WORD, pack, widened
from rudnn._ops.attention.scoring import ScoreNumbers
from rudnn._ops.attention.sequence import Lengths
from rudnn._ops.attention.tiling import Tiling
from rudnn._ops.attention.walks import LIST_HEADER, list_tiles
from rudnn._ops.sizes import cdiv
from rudnn.components import MaskConfig, MaskLayout, TensorMask, TensorOutput, TensorView
from rudnn.components._float8 import Float8
from rudnn.components._geometry import doubled_plus_one
from rudnn.runtime import Plan, interned, launch, target_of

# A scale in this range can be applied inside the exponent without overflow or underflow changing a weight.
_FOLDABLE_SCALES = (2.0**-60, 2.0**60)


def with_unit_stride(tensor: Tensor) -> Tensor:
    """Copying is faster than loading every tile a scalar at a time."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def loadable(call: Call) -> Call:
    copies = {name: with_unit_stride(getattr(call, name)) for name in ("qkv" if call.block_table is None else "q")}
    for name in ("key_lengths", "query_starts", "key_starts"):
        if (integers := getattr(call, name)) is not None:
            copies[name] = integers.contiguous()
    return call._replace(**copies)  # type: ignore[arg-type]


def with_packed_mask(call: Call) -> Call:
    if call.mask is None or call.mask_blocks is not None:
        return call
    bits, blocks = pack(call.mask)
    return call._replace(mask=bits, mask_blocks=blocks)


def score_unit(call: Call) -> float:
    """What the maximum in a softmax state must be multiplied by to be a score."""
    return call.score_scale if _folds_scale(call) else 1.0


def _folds_scale(call: Call) -> bool:
    only_scaled = call.bias is None and call.softcap is None and call.alibi_slopes is None and call.sinks is None
    return only_scaled and _FOLDABLE_SCALES[0] < call.score_scale < _FOLDABLE_SCALES[1]


def whole_state(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """For a tensor whose first axis counts pages or splits, and so must not be repeated for packed sequences."""
    return TensorView.tile_state(tensor, fixed_width=True)


class Operands:
    """`group` is the number of query heads that share a tile."""

    def __init__(self, call: Call, problem: Problem, plan: Plan, group: int = 1) -> None:
        self.call, self.problem, self.plan = call, problem, plan
        self.tiling = _tiling(
            mask=self._mask_config(group, materialized=call.mask is not None),
            head_size=problem.head_size,
            value_size=problem.value_size,
            on_tensor_cores=problem.precision != "float32",
            folds_scale=_folds_scale(call),
            page_size=None if call.block_table is None else call.k.shape[2],
            tail_size=problem.tail_size,
            values_in_keys=problem.values_in_keys,
            float8=_float8_format(call.k),
        )
        self.lengths = _lengths(call)

    def row_tiles(self) -> int:
        """For each head of an item. Packed sequences are one item, whose slots `find_sequence` shares out."""
        return self._tiles(self.call.q.shape[2] * self.tiling.group, self.plan.rows)

    def col_tiles(self) -> int:
        return self._tiles(self.call.k.shape[2], self.plan.cols)

    def shared(self) -> dict[str, Any]:
        call, plan, tiling = self.call, self.plan, self.tiling
        scores = (call.sequences, call.heads, call.queries, call.keys)
        bias = None if call.bias is None else call.bias.expand(scores)
        mask = call.mask
        if mask is not None and call.mask_blocks is None:
            mask = mask.view(torch.uint8).expand(scores)
        elif mask is not None:
            mask = widened(mask, call.queries, cdiv(call.keys, WORD.value)).expand(*scores[:3], -1)
        k, v, keys = call.k, call.v, self.lengths.keys >> 1
        if call.block_table is None and keys < k.shape[2]:  # tiles then read zeros past the last key in reach
            k, v = k[:, :, :keys], v[:, :, :keys]
        if tiling.float8 is not None:
            k, v = k.view(torch.uint8), v.view(torch.uint8)
        keyed_state = self.state if call.block_table is None else whole_state
        return {
            "q": self.state(call.q),
            "k": keyed_state(k),
            "v": keyed_state(v),
            "q_map": self.tensor_map(call.q, plan.rows, tiling.head_size) if tiling.group == 1 else None,
            "k_map": self.tensor_map(k, plan.cols, tiling.head_size),
            "v_map": self.tensor_map(v, plan.cols, tiling.value_size),
            "bias": TensorView.tile_state(bias),
            "bias_map": self.tensor_map(bias, plan.rows, plan.cols) if tiling.group == 1 else None,
            "mask": TensorMask.tile_state(mask),
            "slopes": self.per_head_state(call.alibi_slopes),
            "lengths": self.lengths,
            "numbers": self._score_numbers(),
            "heads": call.heads,
            "group": call.group,
            "tiling": tiling,
        }

    def state(self, tensor: Tensor | None) -> tuple[Any, ...] | None:
        return whole_state(self._per_sequence(tensor))

    def per_head_state(self, numbers: Tensor | None) -> tuple[Any, ...] | None:
        """(Hq,) or (B, Hq) numbers as a column with an entry for each query."""
        if numbers is None:
            return None
        return self.state(numbers[..., None, None].expand(self.call.sequences, *self.call.q.shape[1:3], 1))

    def scale_state(self, scale: Tensor | None) -> tuple[Any, ...] | None:
        """A float8 cache's scale, with an entry for each key head."""
        return None if scale is None else TensorView.tile_state(scale.expand(self.call.k.shape[1]))

    def tensor_map(self, tensor: Tensor | None, rows: int, cols: int) -> Any:
        if not self.plan.descriptors or self.call.block_table is not None:
            return None
        return TensorView.tensor_map(self._per_sequence(tensor), rows, cols)

    def band(self, streamed_rows: int) -> int:
        """How many heads of that many rows fit half the L2 cache."""
        call = self.call
        head_bytes = streamed_rows * (call.q.shape[3] + call.v.shape[3]) * call.q.element_size()
        return max(target_of(call.q.device).l2_cache // 2 // max(head_bytes, 1), 1)

    def tile_lists(self, over_keys: bool) -> tuple[Any, ...] | None:
        """With a prepared mask: the tiles that each tile of queries visits, or each tile of keys."""
        call, plan = self.call, self.plan
        if call.mask_blocks is None:
            return None
        batch = call.mask_blocks.shape[0] if call.key_lengths is None else call.sequences
        blocks = widened(call.mask_blocks, cdiv(call.queries, BLOCK.value), cdiv(call.keys, BLOCK.value))
        blocks = blocks.expand(batch, -1, -1, -1)
        own, walked = cdiv(call.queries * self.tiling.group, plan.rows), cdiv(call.keys, plan.cols)
        if not over_keys:
            blocks, own, walked = blocks.mT, walked, own
        width = 4 * cdiv(LIST_HEADER.value + walked, 4)  # one vector size, and so one kernel, at every length
        lists = blocks.new_empty((*blocks.shape[:2], own, width), dtype=torch.int32)
        arguments = (TensorView.tile_state(blocks), TensorOutput.tile_state(lists), self.lengths)
        config = self._mask_config(self.tiling.group, materialized=False)
        launch(list_tiles, (lists.shape[:3].numel(),), Plan(plan.rows, plan.cols), *arguments, config, over_keys)
        return TensorView.tile_state(lists.expand(call.sequences, call.heads, -1, -1))

    def _tiles(self, rows: int, size: int) -> int:
        return rows // size + self.call.sequences if self.call.is_packed else cdiv(rows, size)

    def _per_sequence(self, tensor: Tensor | None) -> Tensor | None:
        """Packed sequences all read the one batch item."""
        return tensor.expand(self.call.sequences, -1, -1, -1) if tensor is not None and self.call.is_packed else tensor

    def _mask_config(self, group: int, materialized: bool) -> MaskConfig:
        call, window = self.call, (self.call.window_left, self.call.window_right)
        return _mask_config(self.plan.rows, self.plan.cols, call.causal, materialized, window, call.align, group)

    def _score_numbers(self) -> ScoreNumbers:
        call, scale = self.call, self.call.score_scale
        numbers = ScoreNumbers(scale, None, None, None, None, None)
        if call.softcap is not None:
            numbers = numbers._replace(softcap=float(call.softcap), scale_over_softcap=scale / call.softcap)
        if call.seed is not None:
            keep_scale = 1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0
            last_dropped = round(call.dropout_p * 2**31) - 1
            numbers = numbers._replace(seed=call.seed, last_dropped=last_dropped, keep_scale=keep_scale)
        return numbers


def _float8_format(cache: Tensor) -> str | None:
    if cache.dtype == torch.float8_e4m3fn:
        return (Float8.E4M3 if target_of(cache.device).capability >= 89 else Float8.E4M3_BY_BITS).value
    return Float8.E5M2.value if cache.dtype == torch.float8_e5m2 else None


def _lengths(call: Call) -> Lengths:
    """Aligned upper-left, a sequence ends with the last key in its queries' reach. What follows may hold anything."""
    queries, keys = call.q.shape[2], call.keys if call.key_starts is None else call.k.shape[2]
    extra_keys = keys if call.align != "upper_left" or call.reach is None else min(call.reach, keys)
    if not call.is_packed:
        keys = min(keys, queries + extra_keys)
    counts = map(doubled_plus_one, (queries, keys, extra_keys, call.sequences))
    return Lengths(call.key_lengths, call.query_starts, call.key_starts, *counts)


_tiling = interned(Tiling)


@interned
def _mask_config(rows: int, cols: int, *options: Any) -> MaskConfig:
    return MaskConfig(MaskLayout(rows, cols), *options)
