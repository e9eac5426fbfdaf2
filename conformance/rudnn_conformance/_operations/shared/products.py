"""What the suites of linear and conv2d share: a case's operands in each regime of values, and their check."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.call import Call, Mistake
from rudnn_conformance._operations.shared import tensor_calls
from rudnn_conformance._operations.shared.tensor_calls import CallCase, Mistakes, call_of, mistaken
from rudnn_conformance.suite import Layout, Trial

# These give sums of small integers, which have exactly one right answer.
EXACT_REGIMES = (
    "integers",
    "ones",  # the answer is K + bias
    "zero input",  # the answer is the bias, once
    "cancelling",  # partial sums pass float16's range, and come back
)
REGIMES = (
    "normal",
    *EXACT_REGIMES,
    "selection",  # each filter is a single 1, so the output is a copy of the input
    "positive",  # sums only grow, as after a ReLU
    "outliers",  # channels of very different sizes, as in a language model's activations
    "large",  # results near the top of the type's range
    "tiny",  # results near its bottom
)


@dataclass(frozen=True, kw_only=True)
class ProductCase(CallCase):
    regime: str = "normal"
    bias: bool = False
    float32_bias: bool = False  # beside half-precision inputs; rudnn's own kernels only
    input_layout: Layout = CONTIGUOUS
    weight_layout: Layout = CONTIGUOUS
    bias_layout: Layout = CONTIGUOUS


@dataclass(frozen=True)
class Shapes:
    input: tuple[int, ...]
    weight: tuple[int, ...]  # (outputs, channels, ...)
    bias: tuple[int, ...]
    out: tuple[int, ...]
    channel_axis: int  # of the input, counted from the end


def make_call(case: ProductCase, trial: Trial, shapes: Shapes, options: dict[str, Any], nan: bool = False) -> Call:
    input, weight, bias, grad_out = _operands(case, shapes, trial.values)
    if nan:
        input.view(-1)[input.numel() // 2] = math.nan
    inputs = {
        "input": trial.place("input", input, case.input_layout, writable=case.again),
        "weight": trial.place("weight", weight, case.weight_layout, writable=case.again),
    }
    if case.bias:
        dtype = torch.float32 if case.float32_bias else None
        inputs["bias"] = trial.place("bias", bias, case.bias_layout, dtype=dtype, writable=case.again)
    return call_of(case, trial, inputs, grad_out, options=options)


def check_product(call: Call, case: ProductCase, trial: Trial, own_mistakes: Mistakes, very_many_rows: bool) -> None:
    def mistakes(call: Call) -> Iterator[Mistake]:
        for family in (own_mistakes, _bias_mistakes, tf32_mistake):
            yield from family(call)

    if very_many_rows:
        tensor_calls.check_ends(call, trial, mistakes, tf32_mistake)
        return
    got = tensor_calls.check_whole(call, case, trial, mistakes, "exact" if case.regime in EXACT_REGIMES else "bound")
    rounds = case.bias or case.again or case.tf32 or trial.settings.supports.tf32
    if case.regime == "selection" and not rounds and _each_filter_copies(call.arguments[1]):
        trial.exact("out", got["out"], replace(call, upstream={}).balls(trial, "strict")["out"].mid, check="law")


def tf32_mistake(call: Call) -> Iterator[Mistake]:
    if call.arguments[0].dtype == torch.float32:
        yield "The error is that of TF32 products. If they are intended, declare tf32.", replace(call, tf32=True)


def _each_filter_copies(weight: Tensor) -> bool:
    """A stride of 0 along a summed axis repeats a filter's single 1, which makes its copy a sum."""
    return bool((torch.atleast_2d(weight).flatten(1).count_nonzero(1) <= 1).all())


def _bias_mistakes(call: Call) -> Iterator[Mistake]:
    for bias in call.arguments[2:]:
        yield "The bias is left out.", mistaken(call, {2: bias.float() * 0})
        yield "The bias is subtracted.", mistaken(call, {2: -bias.float()})
        for count in (2, 3, 4, 8):
            sentence = f"The bias is added {count} times: once for each split of the sum?"
            yield sentence, mistaken(call, {2: bias.float() * count})


def _operands(case: ProductCase, shapes: Shapes, values: Values) -> tuple[Tensor, ...]:
    """float64 values of the input, weight, bias and upstream gradient."""
    named = {"input": shapes.input, "weight": shapes.weight, "bias": shapes.bias, "grad_out": shapes.out}
    if case.regime in EXACT_REGIMES:
        limits = {"input": 3, "weight": 3, "bias": 100, "grad_out": 2}
        whole = (values.integers(name, named[name], -limit, limit).double() for name, limit in limits.items())
        input, weight, bias, grad_out = whole
    else:
        input, weight, bias, grad_out = (values.normal(name, shape) for name, shape in named.items())
    weight_axis = min(1, weight.ndim - 1)
    channels, terms = weight.shape[weight_axis], math.prod(shapes.weight[weight_axis:])
    along_channels = (-1, *[1] * (-1 - shapes.channel_axis))
    half_precision_range = case.dtype == "float16"

    match case.regime:
        case "ones":
            input, weight = torch.ones_like(input), torch.ones_like(weight)
        case "zero input":
            input = torch.zeros_like(input)
        case "cancelling" if channels > 1:
            # The second half of each group's channels undoes the first, but for a few units.
            half = channels // 2
            source = torch.arange(input.shape[shapes.channel_axis]).reshape(-1, channels)
            input = (input + 24).index_select(shapes.channel_axis, source[:, torch.arange(channels) % half].flatten())
            sign = torch.tensor([1] * half + [-1] * half + [0] * (channels % 2))
            rare = values.booleans("rare", weight.shape, 2 / terms)
            weight = weight * rare + 24 * sign.reshape(along_channels)
        case "selection" if weight.numel():
            input = (input * 2**14).round() / 2**14  # few enough bits for a float32 product made of TF32 ones
            picks = values.integers("picks", (weight.numel() // terms, 1), 0, terms - 1)
            weight = (torch.arange(terms) == picks).double().reshape(weight.shape)
        case "positive":
            input, weight, grad_out = input.abs() + 1, (weight.abs() + 1) / 8, (grad_out.abs() + 1) / 8
        case "outliers":
            sizes = 2.0 ** (values.normal("sizes", (input.shape[shapes.channel_axis],)) * 3).clamp(-8, 8)
            input, weight = input * sizes.reshape(along_channels), weight / 8
        case "large":
            top = 2.0**12 if half_precision_range else 2.0**110
            input, bias, grad_out = input * top, bias * top, grad_out / (8 * math.sqrt(max(input.numel(), 1)))
            weight = weight / math.sqrt(max(terms, 1))
        case "tiny":
            small = 2.0**-10 if half_precision_range else 2.0**-50
            input, weight, bias, grad_out = input * small, weight * small, bias * small**2, grad_out * small
    return input, weight, bias, grad_out
