"""The suites of linear, conv2d and softmax on plain torch functions: right ones pass, and wrong ones are explained."""

import math

import pytest
import torch
from torch.nn import functional

from rudnn_conformance import Supports, _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import FEATURES
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._judging.judge import judge


def mismatches(operation, function, *, every=False, precision="relaxed", **declared):
    """Of the first case of each stratum, or of every case."""
    suite, settings = (
        _operations.named(operation),
        RunSettings(foreign=True, precision=precision, supports=Supports(**declared)),
    )
    for batch in draw_batches(suite, settings):
        for draw in batch.draws if every else batch.draws[:1]:
            verdict = judge(suite, draw.case, settings, function, classify=False)
            if verdict.outcome != "passed":
                yield verdict.mismatch


def eager_linear(input, weight, bias=None):
    return input @ weight.t() if bias is None else input @ weight.t() + bias


def eager_softmax(x, dim):
    if not x.numel():
        return x * 1
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def masked_softmax(x, dim=-1, *, scale=1.0, mask=None):
    scores = x.float() * scale if mask is None else (x.float() * scale).masked_fill(~mask, -math.inf)
    empty = (scores == -math.inf).all(dim, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(dim).masked_fill(empty, 0).to(x.dtype)


@pytest.mark.parametrize(
    ("operation", "function", "precision"),
    [
        ("linear", functional.linear, "relaxed"),
        ("linear", eager_linear, "relaxed"),
        ("conv2d", functional.conv2d, "relaxed"),
        ("softmax", torch.softmax, "relaxed"),
        ("softmax", eager_softmax, "relaxed"),
        ("softmax", masked_softmax, "strict"),
    ],
)
def test_correct_functions_pass(operation, function, precision):
    assert list(mismatches(operation, function, precision=precision)) == []


def test_eager_half_precision_is_not_strict():
    assert next(mismatches("linear", eager_linear, precision="strict")).check in ("exact", "bound")


def in_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    cut = (tensor.detach().contiguous().view(torch.int32) & -(2**13)).view(torch.float32)
    return tensor + (cut - tensor.detach())


def tf32_linear(input, weight, bias=None):
    return functional.linear(in_tf32(input), in_tf32(weight), bias)


def bias_by_row(input, weight, bias=None):
    square = bias is not None and bias.ndim == 1 and input.shape[:-1] == bias.shape
    return functional.linear(input, weight) + bias[:, None] if square else functional.linear(input, weight, bias)


def without_tail(input, weight, bias=None):
    kept = input.shape[-1] // 32 * 32 or None
    return functional.linear(input[..., :kept], weight[..., :kept], bias)


def padded_softmax(x, dim):
    length = x.shape[dim]
    return functional.pad(x.movedim(dim, -1), (0, -length % 16)).softmax(-1)[..., :length].movedim(-1, dim)


@pytest.mark.parametrize(
    ("operation", "function", "hint"),
    [
        ("linear", lambda input, weight, bias=None: functional.linear(input, weight), "bias is left out"),
        ("linear", bias_by_row, "along the rows"),
        ("linear", without_tail, "terms of each sum are left out"),
        ("linear", tf32_linear, "TF32"),
        (
            "conv2d",
            lambda x, weight, *rest, **options: functional.conv2d(x, weight.flip(2, 3), *rest, **options),
            "flipped",
        ),
        ("softmax", lambda x, dim: x.softmax(-1), "along axis"),
        ("softmax", lambda x, dim: (x * math.log(2)).softmax(dim), "base 2"),
        ("softmax", padded_softmax, "zeros, which count"),
        ("softmax", lambda x, dim, mask=None: masked_softmax(x, dim, mask=mask if mask is None else ~mask), "inverted"),
    ],
)
def test_a_known_mistake_is_named(operation, function, hint):
    assert any(hint in " ".join(mismatch.hints) for mismatch in mismatches(operation, function, every=True))


def test_declared_tf32_passes():
    assert list(mismatches("linear", tf32_linear, tf32=True, dtypes=["float32"])) == []


def half_accumulator(input, weight, bias=None):
    total = functional.linear(input[..., :64], weight[..., :64], bias)
    for start in range(64, input.shape[-1], 64):
        total = total + functional.linear(input[..., start : start + 64], weight[..., start : start + 64])
    return total


def remembering():
    """Keeps a copy of each weight that it has seen, as a kernel that packs its weights might."""
    packed = {}

    def linear(input, weight, bias=None):
        _, copy = packed.setdefault(id(weight), (weight, weight.detach().clone()))
        return functional.linear(input, weight + (copy - weight.detach()), bias)

    return linear


@pytest.mark.parametrize(
    ("operation", "function", "check"),
    [
        ("linear", half_accumulator, "exact"),
        ("linear", remembering(), "law"),
        ("linear", lambda input, *rest: functional.linear(input.nan_to_num(), *rest), "bound"),
        (
            "softmax",
            lambda x, dim: x.clamp(min=-1e9 if x.dtype != torch.float16 else None, max=math.inf).softmax(dim),
            "bound",
        ),
    ],
)
def test_a_subtle_fault_is_caught(operation, function, check):
    assert any(mismatch.check == check for mismatch in mismatches(operation, function, every=True))


def plainest(function, ranks):
    def subject(*tensors):
        assert [tensor.ndim for tensor in tensors] == ranks
        for tensor in tensors:
            assert (tensor.dtype, tensor.requires_grad) == (torch.float16, False)
            assert tensor.numel() > 0
            assert tensor.is_contiguous()
            assert tensor.data_ptr() % 16 == 0
        return function(*tensors)

    return subject


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("linear", plainest(functional.linear, [2, 2])),
        ("conv2d", plainest(functional.conv2d, [4, 4])),
        ("softmax", lambda x: plainest(torch.nn.Softmax(-1), [2])(x)),
    ],
)
def test_a_subject_is_sent_only_what_it_declares(operation, function):
    nothing = {"dtypes": ["float16"], "features": [], "layouts": [], "gradients": False, "empty_rows": False}
    assert list(mismatches(operation, function, every=True, **nothing)) == []


@pytest.mark.parametrize("operation", ["linear", "conv2d", "softmax"])
@pytest.mark.parametrize("foreign", [True, False])
def test_strata_have_names_of_their_own_that_no_seed_changes(operation, foreign):
    names = [
        [stratum.name for stratum in _operations.named(operation).strata(RunSettings(seed=seed, foreign=foreign))]
        for seed in (0, 7)
    ]
    assert names[0] == names[1]
    assert len(set(names[0])) == len(names[0])


@pytest.mark.parametrize("key", _operations.REGISTERED)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_stratum_keeps_to_a_single_declared_type(key, dtype):
    settings = RunSettings(foreign=True, supports=Supports(dtypes=dtype, features=FEATURES))
    assert {batch.dtype for batch in draw_batches(_operations.operation(key), settings)} == {dtype}
