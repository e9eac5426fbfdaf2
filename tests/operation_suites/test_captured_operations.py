"""linear, conv2d and softmax on tensors from a file."""

import dataclasses
import math
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from rudnn_conformance._engine.batches import drawn_cases
from rudnn_conformance._engine.judge import judge
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._suites import captured_operations
from rudnn_conformance._suites.capture_files import operation_in

SCOPE = Scope(foreign=True, precision="relaxed")
CAPTURES = {
    "linear": (functional.linear, {"input": (2, 9, 16), "weight": (20, 16), "bias": (20,), "grad_out": (2, 9, 20)}, {}),
    "conv2d": (
        functional.conv2d,
        {"input": (3, 4, 5, 5), "weight": (6, 2, 3, 3)},
        {"groups": "2", "padding": "same", "dilation": "(1, 2)"},
    ),
    "softmax": (torch.softmax, {"x": (3, 30, 10)}, {"dim": "1"}),
}


def saved(folder, shapes, metadata=None, **tensors):
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}
    save_file(drawn | tensors, folder / "capture.safetensors", metadata)
    return str(folder / "capture.safetensors")


def outcomes(operation, path, function):
    suite = dataclasses.replace(
        captured_operations.CAPTURED[operation], strata=partial(captured_operations.captured_strata, operation, path)
    )
    return [judge(suite, case, SCOPE, function).outcome for case in drawn_cases(suite, SCOPE)]


@pytest.mark.parametrize("operation", CAPTURES)
def test_blocks_reach_the_last_element(tmp_path, monkeypatch, operation):
    monkeypatch.setattr(captured_operations, "_BLOCK", 128)
    function, shapes, metadata = CAPTURES[operation]
    name, shape = next(iter(shapes.items()))
    marked = torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    marked.view(-1)[-1] = 9
    path = saved(tmp_path, shapes, metadata, **{name: marked})

    def clamping(first, *rest, **options):
        return function(first.clamp(max=6), *rest, **options)

    assert operation_in(path) == operation
    assert set(outcomes(operation, path, function)) == {"passed"}
    wrong = outcomes(operation, path, clamping)
    assert (wrong[0], wrong[-1]) == ("passed", "failed")


def test_a_row_of_minus_infinity_is_not_held_against_torch(tmp_path):
    path = saved(tmp_path, {}, x=torch.tensor([[1.0, -math.inf], [-math.inf, -math.inf]]))
    assert outcomes("softmax", path, torch.softmax) == ["passed"]


@pytest.mark.parametrize(
    ("operation", "shapes", "metadata", "cause"),
    [
        ("linear", {"input": (2, 3)}, None, "it takes input, weight, bias, grad_out"),
        ("linear", {"input": (2, 3), "weight": (4, 5)}, None, "do not make a call of linear"),
        ("linear", {"input": (2, 3), "weight": (4, 3), "grad_out": (4, 2)}, None, "not of the output's shape"),
        ("linear", {"input": (2, 3), "weight": (4, 3), "bias": (1,)}, None, "a bias of that length"),
        ("conv2d", {"input": (1, 1, 3, 3), "weight": (1, 1, 1, 1)}, {"stride": "2 +"}, "do not make a call of conv2d"),
        ("conv2d", {"input": (1, 1, 3, 3), "weight": (1, 1, 1, 1)}, {"stride": "0"}, "non-positive stride"),
        ("conv2d", {"input": (1, 1, 600, 600), "weight": (1, 1, 9, 9)}, None, "one image's patches"),
        ("softmax", {"x": (2, 3)}, {"dim": "2"}, "do not make a call of softmax"),
        ("softmax", {"x": (2, 0)}, None, "empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, operation, shapes, metadata, cause):
    with pytest.raises(ValueError, match=cause):
        list(captured_operations.captured_strata(operation, saved(tmp_path, shapes, metadata), SCOPE))
