"""Work that the interpreter counts, beside the least that the result needs. No GPU and no clock is involved."""

import dataclasses
from functools import partial

from torch import Tensor
from torch.nn.functional import max_pool2d

from rudnn.runtime import Plan, checked_interpreter, recorded_plans
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance._performance.workloads.series import blank_of, judged
from rudnn_conformance._performance.workloads.serving import Decode
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance.history import Failure, Series

EXCESS = "counted / needed"
_ALLOWED = 1.05
# By planner.
_PRODUCTS_PER_TILE = {"attention_forward": 2, "attention_backward_queries": 3, "attention_backward_keys": 4}


def counted_workloads() -> list[Workload]:
    """Long enough for most tiles to be hidden, under the plans that an H100 would get."""
    attention = partial(Attention, batch=1, heads=1, length=1024, head_size=64, window=200)
    decode = partial(Decode, batch=1, length=2048, heads=8, key_heads=2)
    latent = decode(length=512, heads=64, key_heads=1, head_size=576, latent=512, page_size=64)
    forward = [
        attention(pattern="causal"),
        attention(pattern="window"),
        attention(pattern="window", option="mask"),
        attention(pattern="packed", option="mask"),
        attention(pattern="padded", option="mask"),
    ]
    backward = [dataclasses.replace(workload, backward=True) for workload in forward]
    return [*forward, *backward, decode(), decode(page_size=16), decode(page_size=16, float8="e4m3"), latent]


def blank_series(workload: Workload) -> Series:
    return blank_of(workload, "interpreter", case=f"{workload.case}, counted work")


def count_work(workload: Workload) -> Series:
    tensors = WorkloadTensors(workload, "cpu")
    with checked_interpreter():
        call = tensors.prepare(workload.subject)
    with checked_interpreter() as work, recorded_plans() as choices:
        call()
    if isinstance(workload, Attention):
        unit, counted = "FLOPs", work.flops
        plans = {choice.kernel: choice.plan for choice in choices if choice.kernel in _PRODUCTS_PER_TILE}
        visible = workload.visible()
        cells = sum(_PRODUCTS_PER_TILE[name] * _cells_of_visible_tiles(visible, plan) for name, plan in plans.items())
        needed = 2 * cells * workload.heads * workload.head_size
    else:
        stored = (tensor for name, tensor in tensors.inputs.items() if name in ("k", "v", "k_cache", "v_cache"))
        caches = {tensor.data_ptr(): tensor for tensor in stored}.values()  # loads are counted by address
        unit, counted, needed = "bytes of K and V", sum(map(work.loaded_from, caches)), workload.bytes_moved or 0
    excess = counted / needed
    is_lean = 1 / _ALLOWED <= excess <= _ALLOWED
    failures = [] if is_lean else [Failure("work", f"{counted:,} {unit}, where {needed:,} are needed")]
    figures = {"counted": counted, "needed": needed, EXCESS: excess}
    return judged(blank_series(workload), failures, cases=1, figures=figures, notes={"unit": unit})


def _cells_of_visible_tiles(visible: Tensor, plan: Plan) -> int:
    tiles = max_pool2d(visible.float(), (plan.rows, plan.cols), ceil_mode=True)
    return int(tiles.sum()) * plan.rows * plan.cols
