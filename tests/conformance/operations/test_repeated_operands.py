"""A stride of 0 changes an operand's values, so it can undo what a regime arranged."""

import pytest
import torch
from torch.nn import functional

from rudnn_conformance import _operations
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.conv2d.check import Conv2dCase
from rudnn_conformance._operations.linear.check import LinearCase
from rudnn_conformance._operations.shared.products import REGIMES

SHAPES = {
    "linear": (LinearCase, {"rows": (5,), "depth": 19, "cols": 7}, 2),
    "conv2d": (Conv2dCase, {"batch": 2, "channels": 7, "filters": 5, "image": (6, 5), "kernel": (2, 3)}, 4),
}


def mismatch_of(operation, function, **fields):
    case_type, shape, _ = SHAPES[operation]
    case = case_type(**shape, **fields)
    return judge(_operations.named(operation), case, RunSettings(foreign=True, precision="strict"), function).mismatch


def in_float64(operation):
    return lambda input, weight: getattr(functional, operation)(input.double(), weight.double()).to(input.dtype)


@pytest.mark.parametrize("operation", SHAPES)
@pytest.mark.parametrize("regime", REGIMES)
def test_a_correct_function_passes_whichever_axis_repeats(operation, regime):
    for dtype in ("float16", "bfloat16", "float32"):
        for layout in ("input_layout", "weight_layout"):
            for axis in range(SHAPES[operation][2]):
                fields = {"regime": regime, "dtype": dtype, layout: Layout(repeated=axis)}
                assert mismatch_of(operation, in_float64(operation), **fields) is None, fields


@pytest.mark.parametrize("operation", SHAPES)
def test_repeated_filters_must_still_copy_exactly(operation):
    def one_step_off(input, weight):
        out = in_float64(operation)(input, weight)
        return torch.where(out == 0, out, out.nextafter(2 * out))

    assert mismatch_of(operation, one_step_off, regime="selection", weight_layout=Layout(repeated=0)).check == "law"
