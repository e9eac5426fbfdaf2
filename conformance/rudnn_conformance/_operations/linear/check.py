"""One case of linear."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rudnn_reference
from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, TILES
from rudnn_conformance._judging.call import OperationModel, changing, forward_only
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance._operations.shared.products import ProductCase, Shapes, check_product, make_call
from rudnn_reference._ball import Ball


@dataclass(frozen=True, kw_only=True)
class LinearCase(ProductCase):
    rows: tuple[int, ...] = (1,)  # the input's shape without its last axis
    depth: int = 1  # K
    cols: int | None = 1  # N; None for a weight of one axis
    scalar_bias: bool = False
    nan_row: bool = False  # one input element is NaN, which must show in its own row and in no other


def check(case: LinearCase, trial: Trial) -> None:
    outputs = () if case.cols is None else (case.cols,)
    bias = () if case.scalar_bias else outputs
    shapes = Shapes((*case.rows, case.depth), (*outputs, case.depth), bias, (*case.rows, *outputs), channel_axis=-1)
    trial.sends(ranks=len(case.rows) != 1)
    call = make_call(case, trial, shapes, trial.subject, rudnn_reference.linear, _mistakes(case), nan=case.nan_row)
    if case.rows and case.rows[0] >= PAST_GRID_LIMIT:
        call.check_ends(case, trial)
    else:
        check_product(call, case, trial)


def _mistakes(case: LinearCase) -> dict[str, OperationModel]:
    model = rudnn_reference.linear

    def without_tail(tail: int) -> OperationModel:
        return changing(model, "input", lambda input: functional.pad(input[..., :-tail], (0, tail)))

    def bias_by_row(input: Tensor, weight: Tensor, **arguments: Any) -> dict[str, Ball]:
        return {"out": model(weight, input, **arguments)["out"].mT}

    tails = {case.depth % tile for tile in TILES if tile < case.depth} - {0}
    mistakes = {f"The last {tail} terms of each sum are left out.": without_tail(tail) for tail in tails}
    if case.cols == case.depth > 1:
        mistakes["The weight is read as (in, out), where torch's is (out, in)."] = changing(model, "weight", torch.t)
    if case.bias and not case.scalar_bias and case.rows == (case.cols,) != (1,):
        mistakes["The bias is added along the rows, not the columns."] = forward_only(bias_by_row)
    return mistakes
