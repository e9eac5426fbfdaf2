"""`rudnn.linear`. Its gradients are products of the same operator, so they can be differentiated again."""

import math
from typing import Any

import torch

from rudnn._ops.arguments import autocast, require_broadcast, require_tensor, tf32_allowed
from rudnn._ops.gemm.operands import Operand
from rudnn._ops.gemm.product import multiply
from rudnn._ops.operators import Operator
from rudnn._ops.sizes import require_indexable
from rudnn.runtime import remembered


@remembered
def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """input · weightᵀ + bias, as `torch.nn.functional.linear`, summed in float32 and rounded once.

    Args:
        input: (..., K), in float16, bfloat16 or float32, with any strides.
        weight: (N, K), or (K,) for a result without the last axis; of the input's type.
        bias: (N,) or one value, after any axes of size 1; in float32 or the input's type.

    Returns:
        (..., N), in the input's type.
    """
    input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    require_tensor("input", input)
    require_tensor("weight", weight, (input.dtype,), input.device)
    if weight.dim() not in (1, 2):
        raise ValueError(f"weight must have shape (N, K) or (K,), got {tuple(weight.shape)}")
    if input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
        raise ValueError(f"input must have shape (..., {weight.shape[-1]}) to match weight, got {tuple(input.shape)}")
    matrix = weight if weight.dim() == 2 else weight[None]
    rows, (cols, depth) = math.prod(input.shape[:-1]), matrix.shape
    require_indexable({"input's rows": rows, "weight's rows": cols, "weight's columns": depth})
    if bias is not None:
        require_tensor("bias", bias, (input.dtype, torch.float32), input.device)
        if bias.dim() > 1 and math.prod(bias.shape[:-1]) == 1:
            bias = bias.flatten()
        require_broadcast("bias", bias.shape, (cols,), "(N,)")
        # In float32, or each column's share of the gradient would be rounded before they are added.
        bias = bias if bias.shape == (cols,) else bias.float().expand(cols)
    if input.dim() == 2 and weight.dim() == 2:
        return _linear(input, weight, bias, input.dtype, True)
    output = _linear(input.reshape(rows, depth), matrix, bias, input.dtype, True)
    return output.view((*input.shape[:-1], *weight.shape[:-1]))


def _product(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, may_use_tf32: bool
) -> torch.Tensor:
    output = _empty_output(input, weight, bias, dtype, may_use_tf32)
    lhs, rhs = Operand.of_matrices(input[None]), Operand.of_matrices(weight[None]).transpose()
    multiply(lhs, rhs, Operand.of_matrices(output[None]), bias, tf32=may_use_tf32 and tf32_allowed())
    return output


def _empty_output(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, may_use_tf32: bool
) -> torch.Tensor:
    return input.new_empty(input.shape[0], weight.shape[0], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    input, weight, bias, _, ctx.may_use_tf32 = inputs
    # Each operand serves only the other's gradient: a frozen layer keeps no activations.
    ctx.save_for_backward(input if weight.requires_grad else None, weight if input.requires_grad else None)
    ctx.dtype, ctx.bias_dtype = input.dtype, None if bias is None else bias.dtype


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    grad = grad.to(ctx.dtype)
    grad_input = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_input = _linear(grad, weight.T, None, ctx.dtype, ctx.may_use_tf32)
    if ctx.needs_input_grad[1]:
        grad_weight = _linear(grad.T, input.T, None, ctx.dtype, ctx.may_use_tf32)
    if ctx.needs_input_grad[2]:  # a plain sum, which torch's TF32 setting does not cover
        grad_bias = _linear(grad.new_ones(1, grad.shape[0]), grad.T, None, ctx.bias_dtype, False)[0]
    return grad_input, grad_weight, grad_bias, None, None


_linear = Operator("linear", _product, _empty_output)
_linear.differentiate_by(_backward, _save)
