"""The model of `rudnn.linear`."""

import math

import torch
from torch import Tensor

from rudnn_reference._ball import Ball
from rudnn_reference._ops.products import cast, in_pieces, reshaped, sum_of_products
from rudnn_reference._precision import STRICT, Precision


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: Precision = STRICT,
    grad_out: Tensor | None = None,
) -> dict[str, Ball]:
    """input · weightᵀ + bias as "out"; with `grad_out`, also "dinput", "dweight" and "dbias".

    input is (..., K), weight (N, K) or (K,), and bias (N,) or one value. Rows of "out" and "dinput" depend on their
    own row of `input` and `grad_out` alone, so a sample of a large call's rows can be checked by itself.
    """
    dtype, out_shape = input.dtype, (*input.shape[:-1], *weight.shape[:-1])
    rows, cols, depth = math.prod(input.shape[:-1]), math.prod(weight.shape[:-1]), input.shape[-1]
    left, right = input.reshape(rows, depth), weight.reshape(cols, depth)

    out = sum_of_products(torch.matmul, left, right.T, terms=depth, precision=precision, start=bias)
    if bias is not None:
        out = in_pieces(out, out.mid - bias.detach(), torch.clone, 1, precision.held_in(dtype))
    balls = {"out": reshaped(cast(out, dtype), out_shape)}
    if grad_out is None:
        return balls

    upstream = grad_out.reshape(rows, cols)
    dinput = sum_of_products(torch.matmul, upstream, right, terms=cols, precision=precision)
    dweight = sum_of_products(torch.matmul, upstream.T, left, terms=rows, precision=precision)
    balls["dinput"] = reshaped(cast(dinput, dtype), input.shape)
    balls["dweight"] = reshaped(cast(dweight, dtype), weight.shape)
    if bias is not None:
        addends = upstream.T.reshape(bias.numel(), rows * cols // max(bias.numel(), 1))
        terms = addends.shape[1]
        dbias = sum_of_products(torch.matmul, addends, addends.new_ones(terms), terms=terms, precision=STRICT)
        balls["dbias"] = reshaped(cast(dbias, bias.dtype), bias.shape)
    return balls
