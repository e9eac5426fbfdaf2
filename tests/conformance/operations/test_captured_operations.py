"""linear, conv2d and softmax on tensors from a file."""

import dataclasses
import math
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from rudnn_conformance import Supports, _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import drawn_cases
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.shared import captured_blocks

SETTINGS = RunSettings(foreign=True, precision="relaxed")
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


def capture_of(operation):
    return _operations.operation(operation).capture


def recognising(path):
    return [key for key in _operations.REGISTERED if capture_of(key) and capture_of(key).recognises(path)]


def outcomes(operation, path, function, settings=SETTINGS):
    capture, model = capture_of(operation), _operations.operation(operation).model
    suite = Suite("captured", capture.case_type, partial(capture.strata, path), capture.check, model=model)
    return [judge(suite, case, settings, function).outcome for case in drawn_cases(suite, settings)]


@pytest.mark.parametrize("operation", CAPTURES)
def test_blocks_reach_the_last_element(tmp_path, monkeypatch, operation):
    monkeypatch.setattr(captured_blocks, "_BLOCK", 128)
    function, shapes, metadata = CAPTURES[operation]
    name, shape = next(iter(shapes.items()))
    marked = torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    marked.view(-1)[-1] = 9
    path = saved(tmp_path, shapes, metadata, **{name: marked})

    def clamping(first, *rest, **options):
        return function(first.clamp(max=6), *rest, **options)

    assert recognising(path) == [operation]
    assert set(outcomes(operation, path, function)) == {"passed"}
    wrong = outcomes(operation, path, clamping)
    assert (wrong[0], wrong[-1]) == ("passed", "failed")


@pytest.mark.parametrize(
    ("names", "operations"),
    [
        ("query key value bias", ["attention"]),
        ("q stray", ["attention"]),
        ("input", ["softmax"]),
        ("q k v x", ["softmax"]),
        ("q x weight", ["linear"]),
        ("bias grad_out", []),
    ],
)
def test_at_most_one_operation_recognises_a_file(tmp_path, names, operations):
    assert recognising(saved(tmp_path, dict.fromkeys(names.split(), (2, 2)))) == operations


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
        ("conv2d", {"input": (1, 3, 3, 8), "weight": (2, 3, 3, 8)}, None, "looks transposed"),
        ("conv2d", {"input": (1, 5, 5, 8), "weight": (2, 8, 3, 3)}, None, "layout is NCHW unless stated"),
        ("conv2d", {"input": (1, 1, 3, 3), "weight": (1, 1, 1, 1)}, {"layout": "NHW"}, "layout as 'NHW'"),
        ("softmax", {"x": (2, 3)}, {"dim": "2"}, "do not make a call of softmax"),
        ("softmax", {"x": (2, 0)}, None, "empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, operation, shapes, metadata, cause):
    with pytest.raises(ValueError, match=cause):
        list(capture_of(operation).strata(saved(tmp_path, shapes, metadata), SETTINGS))


@pytest.mark.parametrize(
    ("operation", "name", "value", "cause"),
    [
        ("linear", "weight", math.nan, "NaN in weight, so the result is unspecified"),
        ("linear", "input", 1e38, "past the limit of float32"),
        ("linear", "grad_out", 0, "grad_out of zeros"),
        ("conv2d", "input", -math.inf, "-inf in input"),
        ("softmax", "x", math.inf, "[+]inf in x"),
        ("softmax", "x", -math.inf, "nothing but -inf"),
    ],
)
def test_values_without_one_right_result_are_refused(tmp_path, operation, name, value, cause):
    function, shapes, metadata = CAPTURES[operation]
    path = saved(tmp_path, shapes, metadata, **{name: torch.full(shapes[name], value, dtype=torch.bfloat16)})
    with pytest.raises(ValueError, match=cause):
        outcomes(operation, path, function)


@pytest.mark.parametrize(("operation", "feature"), [("linear", "bias"), ("conv2d", "groups"), ("softmax", "dim")])
def test_an_undeclared_feature_is_refused(tmp_path, operation, feature):
    settings = RunSettings(foreign=True, supports=Supports(features=[]))
    with pytest.raises(ValueError, match=f"{feature}, which the function does not declare"):
        list(capture_of(operation).strata(saved(tmp_path, *CAPTURES[operation][1:]), settings))


@pytest.mark.parametrize(
    ("operation", "shapes", "metadata", "axes"),
    [
        ("linear", {"input": (2, 3, 5), "weight": (5, 7)}, {"weight_layout": "IO"}, "rows 6, inputs 5, outputs 7"),
        (
            "conv2d",
            {"input": (2, 6, 5, 4), "weight": (3, 2, 4, 7), "grad_out": (2, 4, 4, 7)},
            {"layout": "NHWC", "weight_layout": "HWIO"},
            "images 2, channels 4, size 6 by 5, filters 7, kernel 3 by 2",
        ),
        ("softmax", {"x": (3, 30, 10)}, {"dim": "1"}, "rows 30, length 30"),
    ],
)
def test_the_axes_are_read_as_stated_and_described(tmp_path, operation, shapes, metadata, axes):
    path = saved(tmp_path, shapes, metadata)
    assert f"Axes read as: {axes}" in capture_of(operation).describe(path, SETTINGS)
    assert outcomes(operation, path, CAPTURES[operation][0]) == ["passed"]


def test_bounds_that_admit_a_decoy_give_no_pass(tmp_path):
    noise = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    cancelling = torch.cat([noise + 1e6, noise.flip(0) - 1e6], 1)
    path = saved(tmp_path, {}, input=cancelling, weight=torch.ones(3, 128))
    assert outcomes("linear", path, functional.linear) == ["not_run"]
    path = saved(tmp_path, {}, input=cancelling.view(4, 128, 1, 1), weight=torch.ones(3, 128, 1, 1))
    assert outcomes("conv2d", path, functional.conv2d) == ["not_run"]
    path = saved(tmp_path, {}, x=(noise / 256).bfloat16())
    forward = dataclasses.replace(SETTINGS, supports=Supports(gradients=False))
    assert outcomes("softmax", path, lambda x: torch.softmax(x * 0, -1), forward) == ["not_run"]
    assert outcomes("softmax", path, torch.softmax, forward) == ["passed"]
