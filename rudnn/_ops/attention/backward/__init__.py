"""The backward pass. Each gradient is summed by one program in a fixed order, so it needs no atomics."""

from typing import Any

import torch
from torch import Tensor

from rudnn._ops.attention.backward import kernels
from rudnn._ops.attention.backward.tile_gradients import SINK_GRADIENT, attention_backward_rows
from rudnn._ops.attention.call import DIFFERENTIABLE, Call
from rudnn._ops.attention.operands import Operands, loadable, with_packed_mask, with_unit_stride
from rudnn._ops.attention.plans import Problem, bias_gradient_plan, key_gradient_plan, query_gradient_plan
from rudnn._ops.sizes import cdiv
from rudnn.components import TensorOutput, TensorView
from rudnn.runtime import Plan, launch, shrinks_to_fit, target_of


def allocate(call: Call, wanted: list[bool]) -> dict[str, Tensor]:
    inputs = {name: getattr(call, name) for name, is_wanted in zip(DIFFERENTIABLE, wanted, strict=True) if is_wanted}
    return {
        name: call.allocate_like(tensor, tensor.shape[3]) if name in ("q", "k", "v") else tensor.new_empty(tensor.shape)
        for name, tensor in inputs.items()
    }


@shrinks_to_fit
def run(
    call: Call, gradients: dict[str, Tensor], grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, states: Tensor
) -> None:
    """Fill `gradients`."""
    if out.numel() == 0:
        for gradient in gradients.values():
            gradient.zero_()
        return
    call, grad_out = loadable(call), with_unit_stride(grad_out)
    problem, target = Problem.of(call), target_of(out.device)
    row_terms = _row_terms(call, problem, gradients.get("sinks"), grad_out, grad_lse, out, states)
    if call.sequences == 0:
        return
    query_plan = query_gradient_plan(problem, target)
    if query_plan.pack_mask:
        call = with_packed_mask(call)

    def arguments(plan: Plan) -> tuple[Operands, dict[str, Any]]:
        operands = Operands(call, problem, plan)
        return operands, operands.shared() | {
            "grad_out": operands.state(grad_out),
            "grad_out_map": operands.tensor_map(grad_out, plan.rows, problem.value_size),
            "row_terms": operands.state(row_terms),
        }

    grad_bias = gradients.get("bias")
    # A bias with a cell for every score gets its gradient from the queries' kernel, at no extra products.
    bias_is_whole = grad_bias is not None and grad_bias.shape == (*call.q.shape[:3], call.keys)
    if "q" in gradients or bias_is_whole:
        if grad_bias is not None and bias_is_whole and _may_skip_tiles(call):
            grad_bias.zero_()
        _query_gradient(*arguments(query_plan), gradients.get("q"), grad_bias if bias_is_whole else None)
    if "k" in gradients or "v" in gradients:
        _key_gradients(
            *arguments(key_gradient_plan(problem, target)), row_terms, gradients.get("k"), gradients.get("v")
        )
    if grad_bias is not None and not bias_is_whole:
        _reduced_bias_gradient(*arguments(bias_gradient_plan(problem, target)), grad_bias)


def _may_skip_tiles(call: Call) -> bool:
    hiding = (call.mask, call.key_lengths, call.window_left, call.window_right)
    return call.causal or any(option is not None for option in hiding)


def _row_terms(
    call: Call,
    problem: Problem,
    grad_sinks: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    states: Tensor,
) -> Tensor:
    """What the other kernels need to know of each row; and the sinks' gradient, which needs nothing more."""
    batch, heads, rows, _ = out.shape
    # Padded so that the keys' kernel can load them in vectors, or by descriptor, at any length.
    terms = states.new_empty((batch, heads, SINK_GRADIENT.value + 1, cdiv(rows, 16) * 16)).mT
    plan = Plan(rows=8192 // max(problem.value_size, 64), cols=problem.value_size)
    launch(
        attention_backward_rows,
        (batch * heads * cdiv(rows, plan.rows),),
        plan,
        *(TensorView.tile_state(tensor, fixed_width=True) for tensor in (out, grad_out, states, terms)),
        TensorView.tile_state(None if grad_lse is None else grad_lse[..., None]),
        None if call.sinks is None or grad_sinks is None else call.sinks.contiguous(),
        plan.rows,
        plan.cols,
    )
    if grad_sinks is not None:
        grad_sinks.copy_(torch.sum(terms[..., SINK_GRADIENT.value], (0, 2)))
    return terms


def _query_gradient(
    operands: Operands, shared: dict[str, Any], grad_q: Tensor | None, grad_bias: Tensor | None
) -> None:
    call, plan = operands.call, operands.plan
    row_tiles = operands.row_tiles()
    launch(
        kernels.attention_backward_queries,
        (call.q.shape[0] * call.heads * row_tiles,),
        plan,
        **shared,
        lists=operands.tile_lists(over_keys=True),
        grad_q=operands.state(grad_q),
        grad_bias=TensorOutput.tile_state(grad_bias),
        row_tiles=row_tiles,
        band=operands.band(call.keys) * call.group,
    )


def _key_gradients(
    operands: Operands, shared: dict[str, Any], row_terms: Tensor, grad_k: Tensor | None, grad_v: Tensor | None
) -> None:
    call, problem, plan = operands.call, operands.problem, operands.plan
    col_tiles = operands.col_tiles()
    # These plans have no registers left for the row terms' pointers. A descriptor's buffers need 128 bytes each.
    by_descriptor = problem.is_plain and problem.width == 128 and plan.rows >= 32
    shared = shared | {
        "row_terms_map": operands.tensor_map(row_terms.mT, 1, plan.rows) if by_descriptor else None,
        "lists": operands.tile_lists(over_keys=False),
        "col_tiles": col_tiles,
        "band": operands.band(call.queries * call.group),
    }
    # Past head size 128 the registers hold only one of the two accumulators.
    for keys, values in ((grad_k, None), (None, grad_v)) if problem.width > 128 else ((grad_k, grad_v),):
        if keys is not None or values is not None:
            grid = (call.k.shape[0] * call.k.shape[1] * col_tiles,)
            outputs = {"grad_k": operands.state(keys), "grad_v": operands.state(values)}
            launch(kernels.attention_backward_keys, grid, plan, **shared, **outputs)


def _reduced_bias_gradient(operands: Operands, shared: dict[str, Any], grad_bias: Tensor) -> None:
    batch, heads, rows, cols = grad_bias.shape
    plan = operands.plan
    launch(
        kernels.attention_backward_bias,
        (batch * heads * cdiv(rows, plan.rows) * cdiv(cols, plan.cols),),
        plan,
        **shared,
        grad_bias=TensorOutput.tile_state(grad_bias),
        batches=operands.call.sequences,
        sums_rows=rows == 1,
        sums_cols=cols == 1,
    )
