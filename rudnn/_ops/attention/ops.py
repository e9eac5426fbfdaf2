"""Attention as torch operators, with their fake and autograd rules."""

from typing import Any

import torch
from torch import Tensor

from rudnn._ops.arguments import forbid_double_backward
from rudnn._ops.attention import backward, forward
from rudnn._ops.attention.call import CALL_SCHEMA, DIFFERENTIABLE, Call

_TENSOR_FIELDS = [name for name, kind in Call.__annotations__.items() if kind in (Tensor, Tensor | None)]


@torch.library.custom_op("rudnn::attention", mutates_args=(), schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)")
def attention_op(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    return forward.run(Call(*fields))


@attention_op.register_fake
def _(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    return forward.allocate(Call(*fields))


@torch.library.custom_op(
    "rudnn::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor states, bool[] wanted, {CALL_SCHEMA}) -> Tensor[]",
)
def attention_backward_op(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, states: Tensor, wanted: list[bool], *fields: Any
) -> list[Tensor]:
    call = Call(*fields)
    gradients = backward.allocate(call, wanted)
    backward.run(call, gradients, grad_out, grad_lse, out, states)
    return list(gradients.values())


@attention_backward_op.register_fake
def _(grad_out: Tensor, grad_lse: Tensor, out: Tensor, states: Tensor, wanted: list[bool], *fields: Any) -> Any:
    return list(backward.allocate(Call(*fields), wanted).values())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    call, (out, _, states) = Call(*inputs), output
    ctx.save_for_backward(out, states, *(getattr(call, name) for name in _TENSOR_FIELDS))
    ctx.options = {name: value for name, value in call._asdict().items() if name not in _TENSOR_FIELDS}
    ctx.mark_non_differentiable(states)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    out, states, *tensors = ctx.saved_tensors
    call = Call(**dict(zip(_TENSOR_FIELDS, tensors, strict=True)), **ctx.options)
    wanted = list(ctx.needs_input_grad[: len(DIFFERENTIABLE)])
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    gradients = iter(attention_backward_op(grad_out, grad_lse, out, states, wanted, *call))
    return (*(next(gradients) if is_wanted else None for is_wanted in wanted), *[None] * (len(call) - len(wanted)))


attention_op.register_autograd(_differentiate, setup_context=_save)
forbid_double_backward(attention_backward_op, "rudnn's attention")
