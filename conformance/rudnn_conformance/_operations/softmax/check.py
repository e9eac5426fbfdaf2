"""One case of softmax."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT
from rudnn_conformance._judging.call import Call, Mistake
from rudnn_conformance._operations.shared import softmax_rows, tensor_calls
from rudnn_conformance._operations.shared.tensor_calls import CallCase, call_of, mistaken, rearranged
from rudnn_conformance.suite import Layout, Trial
from rudnn_reference import Ball, Precision
from rudnn_reference.parts import row_sums


@dataclass(frozen=True, kw_only=True)
class SoftmaxCase(CallCase):
    others: tuple[int, ...] = (1,)  # the input's shape without the axis `dim`
    length: int | None = 1  # None for an input with no axes
    dim: int = -1
    regime: str = "normal"
    hidden: str = ""  # the pattern of entries that are hidden, by −inf unless `mask`
    # These two go to a subject with a parameter of that name. For any other, they are worked into the input.
    mask: bool = False
    scale: float = 1.0
    mask_shared: int | None = None  # an axis of `others` that the mask broadcasts along
    x_layout: Layout = CONTIGUOUS
    mask_layout: Layout = CONTIGUOUS

    def strict_only(self) -> bool:
        """Eager code writes the sum of the exponentials to the input type, where it may not fit."""
        return self.regime == "equal" and (self.length or 1) > torch.finfo(self.torch_dtype).max

    def traits(self) -> frozenset[str]:
        return super().traits() - {"others"} | ({"dim"} if self.dim != -1 else set())


def check(case: SoftmaxCase, trial: Trial) -> None:
    shape = (*case.others, 1 if case.length is None else case.length)
    accepted, axis_of_rows = parameters_of(trial.subject), case.dim % len(shape)

    def placed(name: str, values: Tensor, layout: Layout, **options: Any) -> Tensor:
        return trial.place(name, turned(values), layout, **options)

    def turned(values: Tensor) -> Tensor:
        return values.reshape(()) if case.length is None else values.movedim(-1, case.dim)

    x, layout = softmax_rows.scores(case.regime, shape, case.torch_dtype, trial.values), case.x_layout
    options: dict[str, Any] = {}
    if case.scale != 1 and "scale" in accepted:
        options["scale"] = case.scale
    elif case.scale != 1:
        x = x * case.scale
    if case.hidden:
        # torch.softmax gives NaN for a row of −inf, so zeros are asked only of a subject that takes a mask.
        pattern = "some" if case.hidden == "whole rows" and "mask" not in accepted else case.hidden
        mask_shape = tuple(1 if axis == case.mask_shared else size for axis, size in enumerate(shape))
        keep = softmax_rows.visible(pattern, mask_shape, trial.values)
        if case.mask and "mask" in accepted:
            options["mask"] = placed("mask", keep, case.mask_layout)
            x = x.where(keep, x + 200) if case.regime == "normal" else x  # values under the mask must not matter
        else:
            x = x.where(keep, -math.inf)
            if layout.repeated == axis_of_rows:  # that would repeat a −inf over its whole row
                layout = CONTIGUOUS
    inputs = {"x": placed("x", x, layout, writable=case.again)}
    grad_out = turned(trial.values.normal("grad_out", shape) + 1)

    trial.sends(ranks=inputs["x"].ndim != 2, dim=axis_of_rows != len(shape) - 1, **dict.fromkeys(options, True))
    adapter = with_dim(trial.subject, case.dim, options)
    call = call_of(case, trial, inputs, grad_out, adapter=adapter, for_model={"dim": case.dim, **options})
    if case.others[:1] >= (PAST_GRID_LIMIT,):
        tensor_calls.check_ends(call, trial, _mistakes)
        return
    out = tensor_calls.check_whole(call, case, trial, _mistakes)["out"].detach()
    if not (case.again or case.statistical):
        check_sums(out, inputs["x"], case.dim, options, trial)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # torch's own functions do not tell
        return {}


def with_dim(subject: Callable[..., Tensor], dim: int, options: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
    """A subject may take the input alone, as long as it is asked only for the last axis."""
    kinds = [parameter.kind for parameter in parameters_of(subject).values()]
    if dim == -1 and kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]:
        return subject
    if "dim" in parameters_of(subject):
        return partial(subject, dim=dim, **options)
    return lambda x: subject(x, dim, **options)


def check_sums(out: Tensor, x: Tensor, dim: int, options: Mapping[str, Any], trial: Trial) -> None:
    """Errors in the scores may move each weight far, but they cannot move a row's sum."""
    name = "the sum of a row"

    def model(precision: Any) -> dict[str, Ball]:
        return {name: row_sums(x, dim, **options, precision=Precision(precision))}

    trial.bounded({name: out.double().sum(dim)}, model, dtypes={name: torch.float64}, check="law", source="out")


def _mistakes(call: Call) -> Iterator[Mistake]:
    (x,), options = call.arguments, call.for_model
    dim, scale = options["dim"], options.get("scale", 1.0)
    yield "The exponentials are in base 2.", mistaken(call, scale=scale * math.log(2))
    for axis in range(x.ndim):
        if axis != dim % x.ndim:
            named = -1 if axis == x.ndim - 1 else axis  # the same sentence at every rank
            yield f"The softmax is taken along axis {named}.", mistaken(call, dim=axis)
    if "scale" in options:
        yield "The scale is ignored.", mistaken(call, scale=1.0)
        if scale:
            yield "The scale divides, as a temperature does.", mistaken(call, scale=1 / scale)
    if "mask" in options:
        yield "The mask is inverted: True must keep.", mistaken(call, mask=~options["mask"])
        yield "The mask is ignored.", mistaken(call, mask=None)
    elif x.ndim:
        length = x.shape[dim]
        tiles = {f"a multiple of {tile}": tile for tile in (16, 32, 64, 128)}
        for words, tile in (tiles | {"a power of two": 1 << (length - 1).bit_length()}).items():
            if count := -length % tile:
                padded = mistaken(call, {0: functional.pad(x.movedim(dim, -1), (0, count))}, dim=-1)
                sentence = f"The row is padded to {words} with zeros, which count in the sum."
                yield sentence, rearranged(padded, lambda out: out[..., :length].movedim(-1, dim))
