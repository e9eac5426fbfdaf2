"""A second forward kernel, for sm_90, which a plan asks for with `warp_groups`. See docs/hopper.md."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rudnn._ops.attention.call import Call
from rudnn._ops.attention.hopper.kernel import GROUP_ROWS, attention_forward_hopper
from rudnn._ops.attention.operands import Operands
from rudnn._ops.attention.plans import Problem
from rudnn.components import TensorView
from rudnn.runtime import Plan, is_compiled, launch, target_of

_COLS = 128
# By head size: the most warp groups that the registers hold, and the most stages that shared memory does.
_MOST = {64: (3, 3), 128: (2, 2)}
_FEWEST = 2  # of either
_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)


def covers(call: Call, problem: Problem) -> bool:
    """The interpreter cannot run Gluon, and TMA cannot load a tensor that is empty or that repeats one row."""
    device, size = call.q.device, int(call.q.shape[3])
    is_dense = problem.is_plain and not problem.paged and call.sinks is None
    return (
        target_of(device).name == "sm_90"
        and is_compiled(device)
        and is_dense
        and problem.precision == "half"
        and size == call.v.shape[3]
        and size in _MOST
        and all(TensorView.tensor_map(tensor, _COLS, size) for tensor in (call.q, call.k, call.v))
    )


def run(call: Call, problem: Problem, plan: Plan, out: Tensor, lse: Tensor, states: Tensor) -> None:
    groups, stages = (
        max(_FEWEST, min(asked, most))
        for asked, most in zip((plan.warp_groups, plan.stages), _MOST[int(problem.head_size)], strict=True)
    )
    programs = plan.programs if plan.programs > 0 else target_of(out.device).multiprocessors
    plan = Plan(groups * GROUP_ROWS.value, _COLS, stages=stages, warp_groups=groups)
    call = _from_first_key_in_sight(call)
    operands = Operands(call, problem, plan)
    shared = operands.shared()
    (k, *_), (v, *_) = shared["k"], shared["v"]  # these end with the last key in reach
    matrices, row_tiles = out.shape[0] * call.heads, operands.row_tiles()
    launch(
        attention_forward_hopper,
        (min(programs, matrices * row_tiles),),
        plan,
        **{name: shared[name] for name in ("q", "k", "v", "lengths", "numbers", "heads", "group", "tiling")},
        q_map=_descriptor(call.q, GROUP_ROWS.value),
        k_map=_descriptor(k, _COLS),
        v_map=_descriptor(v, _COLS),
        out_map=_descriptor(out, GROUP_ROWS.value),
        states=states,
        lse=lse,
        slots=matrices * row_tiles,
        row_tiles=row_tiles,
        band=min(operands.band(call.keys) * call.group, matrices),
        stages=stages,
    )


def _from_first_key_in_sight(call: Call) -> Call:
    """Keys behind every query's window may hold NaN, and TMA cannot load zeros in their place."""
    if call.align != "lower_right" or call.window_left is None:
        return call
    first = max(call.keys - call.queries - call.window_left, 0)
    return call._replace(k=call.k[:, :, first:], v=call.v[:, :, first:])


def _descriptor(tensor: Tensor, rows: int) -> TensorDescriptor:
    made: Any = TensorView.tensor_map(tensor, rows, int(tensor.shape[3]))
    return TensorDescriptor(tensor, made.shape, made.strides, made.block_shape, _SWIZZLED)
