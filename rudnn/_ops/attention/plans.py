"""The launch plans of the attention kernels. A plan's rows are queries and its columns are keys."""

from dataclasses import replace
from typing import NamedTuple

import torch

from rudnn._ops.arguments import tf32_allowed
from rudnn._ops.attention.call import Call
from rudnn._ops.sizes import cdiv, next_power_of_2
from rudnn.components.views import loads_whole_vectors
from rudnn.runtime import MAX_HEAD_SIZE, Plan, Target, planner

_FEW_QUERIES = 32  # up to here the keys' memory traffic decides, and a group's heads share a tile
_KEYS_WORTH_PACKING = 512  # below this, preparing a mask costs more launches than its empty tiles cost time
_SMALLEST_TILE = 16
_RESERVED_SHARED_MEMORY = 2048  # barriers and reductions
_WIDE_GRADIENT_PLAN = Plan(32, 32, warps=8)  # the 64 rows of Hopper's products would spill


def padded(head_size: int) -> int:
    return max(next_power_of_2(head_size), _SMALLEST_TILE)


class Problem(NamedTuple):
    """What a plan may depend on. Sizes are bucketed, so that new lengths reuse plans and compiled kernels."""

    precision: str  # "half", "tf32" or "float32"
    head_size: int
    value_size: int
    queries: int
    keys: int
    key_heads: int  # over the whole batch
    group: int
    causal: bool
    masked: bool
    mask_aligned: bool
    paged: bool
    ragged: bool  # items end before their tensors do, so edge tiles cannot use descriptors
    bias_bytes: int  # per score
    extra_score_work: bool  # softcap, ALiBi or dropout
    aligned: bool  # every operand can be loaded 16 bytes at a time
    tail_size: int = 0  # channels of q and k past `head_size`
    values_in_keys: bool = False  # V is K's first channels, as in latent attention
    float8: bool = False  # K and V take a byte for each channel

    @staticmethod
    def of(call: Call) -> "Problem":
        tiled = [call.q, call.k, call.v] + ([] if call.bias is None else [call.bias])
        head_size, tail_size, values_in_keys = _key_channels(call)
        return Problem(
            precision="half" if call.q.dtype != torch.float32 else "tf32" if tf32_allowed() else "float32",
            head_size=head_size,
            value_size=padded(call.v.shape[3]),
            queries=next_power_of_2(call.queries),
            keys=next_power_of_2(call.keys),
            key_heads=next_power_of_2(call.sequences * call.k.shape[1]),
            group=call.group,
            causal=call.causal,
            masked=call.mask is not None,
            mask_aligned=call.mask is None or loads_whole_vectors(call.mask),
            paged=call.block_table is not None,
            ragged=call.is_packed or call.key_lengths is not None,
            bias_bytes=0 if call.bias is None else call.bias.element_size(),
            extra_score_work=call.softcap is not None or call.alibi_slopes is not None or call.seed is not None,
            aligned=all(map(loads_whole_vectors, tiled)),
            tail_size=tail_size,
            values_in_keys=values_in_keys,
            float8=call.k.element_size() == 1,
        )

    @property
    def width(self) -> int:
        return max(self.head_size, self.value_size)

    @property
    def is_wide(self) -> bool:
        """Whether a tile of 64 results fills half of a multiprocessor's registers."""
        return self.width > 256

    @property
    def item_bytes(self) -> int:
        return 2 if self.precision == "half" else 4

    @property
    def is_plain(self) -> bool:
        """Whether a score needs no registers besides its own."""
        return self.aligned and not (self.masked or self.ragged or self.bias_bytes or self.extra_score_work)


def _key_channels(call: Call) -> tuple[int, int, bool]:
    """The widths of a key's tile and of its tail, and whether the first holds the values. So 576 is 512 + 64."""
    size, value_size = call.q.shape[3], padded(call.v.shape[3])
    shared = call.block_table is not None and call.values_lie_in_keys and size <= 2 * value_size
    head_size = value_size if shared else min(padded(size), MAX_HEAD_SIZE)
    return head_size, padded(size - head_size) if size > head_size else 0, shared


@planner("attention_forward")
def forward_plan(problem: Problem, target: Target) -> Plan:
    pack_heads = problem.queries <= _FEW_QUERIES
    rows = problem.queries * (problem.group if pack_heads else 1)
    if problem.precision != "half":
        plan = _float32_plan(problem)
    elif problem.is_wide:
        plan = _wide_forward_plan(problem, target, rows)
    elif rows <= 32 and problem.float8:  # as many bytes in flight as from a half-precision cache
        plan = Plan(32, 128 if problem.width <= 128 else 64, warps=8, stages=3)
    elif rows <= 32:
        plan = Plan(32, 64 if problem.width <= 128 else 32, warps=4, stages=3)
    elif problem.width > 128:
        plan = Plan(128, 64, warps=8) if problem.is_plain else Plan(64, 32, warps=4)
    elif not problem.is_plain or not target.has_async_products:
        plan = Plan(128, 64 if problem.aligned else 32, warps=8, stages=3)
    elif problem.width == 128:
        plan = Plan(128, 128, warps=8, stages=3)
    else:
        # At 128 registers two programs share a multiprocessor, so that one's softmax overlaps the other's products.
        plan = Plan(128, 64, warps=8, stages=3)
    if rows < plan.rows:
        keeps_warps = problem.is_wide or problem.float8
        plan = replace(plan, rows=max(next_power_of_2(rows), _SMALLEST_TILE), warps=plan.warps if keeps_warps else 4)
    plan = _finish(plan, problem, target, holds_rows=problem.head_size + problem.tail_size)
    if problem.paged:  # the page numbers are fetched ahead of their keys, which takes half the stages
        plan = replace(plan, stages=2 * plan.stages - 1)
    programs = problem.key_heads * (1 if pack_heads else problem.group) * cdiv(rows, plan.rows)
    # Two programs per multiprocessor keep enough loads in flight; under four tiles each, merging costs more.
    splits = min(2 * target.multiprocessors // programs, problem.keys // (4 * plan.cols)) if rows <= 128 else 1
    return replace(plan, splits=max(splits, 1), pack_heads=pack_heads)


def _wide_forward_plan(problem: Problem, target: Target, rows: int) -> Plan:
    if rows <= 16 and not problem.float8:
        return Plan(16, 32, warps=4, stages=3)
    # Hopper's products take 64 rows. Those spill if there is much more to hold, such as the addresses of two caches.
    if target.name == "sm_90" and problem.is_plain and problem.queries > _FEW_QUERIES:
        return Plan(64, 32, warps=8)
    latent = problem.values_in_keys and not problem.float8
    if target.name == "sm_90" and latent and rows > 32 and problem.aligned and not problem.extra_score_work:
        return Plan(64, 64, warps=8)
    return Plan(32, 64 if latent else 32, warps=8, stages=3)


@planner("attention_backward_queries")
def query_gradient_plan(problem: Problem, target: Target) -> Plan:
    if problem.precision != "half":
        plan = _float32_plan(problem)
    elif problem.is_wide:
        plan = _WIDE_GRADIENT_PLAN
    elif problem.width > 128:
        plan = Plan(64, 32, warps=4)
    else:
        plan = Plan(128, 64 if problem.aligned and not problem.extra_score_work else 32, warps=8, stages=3)
    return _finish(plan, problem, target, holds_rows=problem.head_size + problem.value_size)


@planner("attention_backward_keys")
def key_gradient_plan(problem: Problem, target: Target) -> Plan:
    if problem.precision != "half":
        plan = _float32_plan(problem)
    elif problem.is_wide:
        plan = _WIDE_GRADIENT_PLAN
    elif problem.width > 128:
        plan = Plan(32, 128, warps=8)
    else:
        spills_sooner = target.capability > 80 and not target.has_async_products  # as on sm_89 and sm_120
        rows = 64 if problem.is_plain and not spills_sooner else 32
        # At head size 128 two accumulators fill half the registers. K and V take another quarter, unless the
        # products read them from shared memory.
        if problem.width == 128 and (problem.extra_score_work or not target.has_async_products):
            rows = 16
        plan = Plan(rows, 128, warps=8, stages=3)
    plan = _finish(plan, problem, target, holds_cols=problem.head_size + problem.value_size)
    # Ragged edge tiles load by pointer anyway, and this kernel has no registers for both ways.
    return replace(plan, descriptors=False) if problem.ragged else plan


@planner("attention_backward_bias")
def bias_gradient_plan(problem: Problem, target: Target) -> Plan:
    if problem.precision != "half":
        plan = _float32_plan(problem)
    else:
        plan = _WIDE_GRADIENT_PLAN if problem.is_wide else Plan(64, 64, warps=4)
    return _finish(plan, problem, target)


def _float32_plan(problem: Problem) -> Plan:
    """Operands of IEEE products sit in registers, so larger tiles spill and compile slowly."""
    return Plan(32, 32, warps=4 if problem.width <= 64 else 8) if problem.width <= 128 else Plan(16, 16, warps=8)


def _finish(plan: Plan, problem: Problem, target: Target, holds_rows: int = 0, holds_cols: int = 0) -> Plan:
    """Shrink a plan until it fits. A program holds that many channels of its rows or columns, and streams the rest."""

    pack_mask = problem.keys >= _KEYS_WORTH_PACKING or not problem.mask_aligned  # bits always load as vectors
    mask_bytes = int(problem.masked and not pack_mask)

    def reads_registers(plan: Plan) -> bool:
        """Whether a wide head's tile is too short for Hopper's products."""
        return problem.is_wide and plan.rows < 64

    def shared_memory(plan: Plan) -> int:
        channels = problem.head_size + problem.tail_size + (0 if problem.values_in_keys else problem.value_size)
        held = plan.rows * holds_rows + plan.cols * holds_cols
        streamed = channels * ((0 if holds_rows else plan.rows) + (0 if holds_cols else plan.cols))
        scores = plan.rows * plan.cols
        stage = streamed * (1 if problem.float8 else problem.item_bytes) + scores * (problem.bias_bytes + mask_bytes)
        # Before Hopper's asynchronous products, and for small tiles, the weights pass through shared memory too.
        weights = 0 if target.name == "sm_90" and problem.precision == "half" and plan.rows >= 64 else 4 * scores
        # Products that read registers need one buffer fewer. Wide heads cannot afford to leave it spare.
        buffers = max(plan.stages - 1, 1) if reads_registers(plan) else plan.stages
        return held * problem.item_bytes + buffers * stage + weights + _RESERVED_SHARED_MEMORY

    while shared_memory(plan) > target.shared_memory:
        if plan.stages > 2:
            plan = replace(plan, stages=2)
        elif max(plan.rows, plan.cols) > _SMALLEST_TILE:
            halved = {"rows": plan.rows // 2} if plan.rows > plan.cols else {"cols": plan.cols // 2}
            plan = replace(plan, warps=plan.warps if problem.is_wide else 4, **halved)  # type: ignore[arg-type]
        else:
            plan = replace(plan, stages=1)
            break
    # Where products read registers, as on sm_120 and in short tiles, descriptors make these kernels spill.
    by_descriptor = target.has_async_products and problem.precision == "half" and problem.queries > _FEW_QUERIES
    return replace(plan, descriptors=by_descriptor and not reads_registers(plan), pack_mask=pack_mask)
