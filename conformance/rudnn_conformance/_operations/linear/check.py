"""One case of linear."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch.nn import functional

from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, TILES
from rudnn_conformance._judging.call import Call, Mistake
from rudnn_conformance._operations.shared.products import ProductCase, Shapes, check_product, make_call
from rudnn_conformance._operations.shared.tensor_calls import mistaken, rearranged
from rudnn_conformance.suite import Trial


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
    call = make_call(case, trial, shapes, {}, nan=case.nan_row)
    check_product(call, case, trial, partial(_mistakes, case), very_many_rows=case.rows >= (PAST_GRID_LIMIT,))


def _mistakes(case: LinearCase, call: Call) -> Iterator[Mistake]:
    input, weight, *_ = call.arguments
    for tile in TILES:
        if tile < case.depth and (tail := case.depth % tile):
            shortened = functional.pad(input[..., :-tail], (0, tail))
            sentence = f"The last terms of each sum are left out: those after its last whole tile of {tile}."
            yield sentence, mistaken(call, {0: shortened})
    if case.cols == case.depth > 1:
        yield "The weight is read as (in, out), where torch's is (out, in).", mistaken(call, {1: weight.T})
    if case.bias and not case.scalar_bias and case.rows == (case.cols,) != (1,):
        swapped = mistaken(call, {0: weight, 1: input})
        yield "The bias is added along the rows, not the columns.", rearranged(swapped, lambda out: out.mT)
