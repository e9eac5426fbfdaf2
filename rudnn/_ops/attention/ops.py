"""Attention as torch operators, with their fake and autograd rules."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rudnn._ops.attention import backward, forward
from rudnn._ops.attention.call import CALL_SCHEMA, DIFFERENTIABLE, Call
from rudnn._ops.operators import Operator

_TENSORS = [at for at, kind in enumerate(Call.__annotations__.values()) if kind in (Tensor, Tensor | None)]
_OPTIONS = [at for at in range(len(Call._fields)) if at not in _TENSORS]
_tensors_of, _options_of = itemgetter(*_TENSORS), itemgetter(*_OPTIONS)
_in_calls_order = itemgetter(*map((_TENSORS + _OPTIONS).index, range(len(Call._fields))))


def _attend(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    return forward.run(Call(*fields))


def _allocate(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    return forward.allocate(Call(*fields))


def _gradients(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, states: Tensor, wanted: list[bool], *fields: Any
) -> list[Tensor]:
    call = Call(*fields)
    gradients = backward.allocate(call, wanted)
    backward.run(call, gradients, grad_out, grad_lse, out, states)
    return list(gradients.values())


def _allocate_gradients(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, states: Tensor, wanted: list[bool], *fields: Any
) -> list[Tensor]:
    return list(backward.allocate(Call(*fields), wanted).values())


attention_op = Operator("attention", _attend, _allocate, f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)")
attention_backward_op = Operator(
    "attention_backward",
    _gradients,
    _allocate_gradients,
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor states, bool[] wanted, {CALL_SCHEMA}) -> Tensor[]",
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    out, _, states = output
    ctx.save_for_backward(out, states, *_tensors_of(inputs))
    ctx.options = _options_of(inputs)
    ctx.mark_non_differentiable(states)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    out, states, *tensors = ctx.saved_tensors
    fields = _in_calls_order((*tensors, *ctx.options))
    wanted = list(ctx.needs_input_grad[: len(DIFFERENTIABLE)])
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    gradients = iter(attention_backward_op(grad_out, grad_lse, out, states, wanted, *fields))
    return (*[next(gradients) if is_wanted else None for is_wanted in wanted], *[None] * (len(fields) - len(wanted)))


attention_op.differentiate_by(_differentiate, _save)
attention_backward_op.forbid_gradient("rudnn's attention")
