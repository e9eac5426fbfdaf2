"""Attention on tensors from a file."""

import dataclasses
import math
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from rudnn_conformance import Supports
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.attention import OPERATION
from rudnn_conformance._operations.attention.dense import captured

CAPTURE = OPERATION.capture
SETTINGS = RunSettings(foreign=True, precision="relaxed")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


@pytest.fixture
def tensors():
    return {"q": normal(2, 4, 150, 8), "k": normal(2, 2, 90, 8), "v": normal(2, 2, 90, 12)}


@pytest.fixture
def verdicts_on(tmp_path):
    def judge_file(subject, tensors, metadata=None, settings=SETTINGS):
        path = str(tmp_path / "inputs.safetensors")
        save_file(tensors, path, metadata)
        suite = Suite(
            "captured", CAPTURE.case_type, partial(CAPTURE.strata, path), CAPTURE.check, model=OPERATION.model
        )
        return [
            judge(suite, draw.case, settings, subject)
            for batch in draw_batches(suite, settings)
            for draw in batch.draws
        ]

    return judge_file


@pytest.fixture
def in_pieces(monkeypatch):
    """Small files then take the way of large ones: one head in a call, and a sample of the rows."""
    monkeypatch.setattr(captured, "_SCORES_PER_CALL", 1)
    monkeypatch.setattr(captured, "_SCORES_MODELLED", 1)


def test_a_small_file_is_checked_whole_with_gradients_and_metadata(tensors, verdicts_on, math_backend):
    seen = []

    def subject(*arguments, **options):
        seen.append(options)
        return math_backend(*arguments, **options)

    found = verdicts_on(subject, tensors, {"is_causal": "True", "scale": "0.5"})
    assert [verdict.outcome for verdict in found] == ["passed"] * 2
    assert seen[0] == {"is_causal": True, "scale": 0.5, "enable_gqa": True}
    assert sum(verdict.elements for verdict in found) == 2 * 4 * 150 * 12 + sum(t.numel() for t in tensors.values())


@pytest.mark.parametrize("mask", [normal(2, 1, 150, 90) > -1, normal(4, 1, 90).float(), normal(90)])
def test_masks_broadcast_over_the_pieces(mask, tensors, verdicts_on, math_backend, in_pieces):
    found = verdicts_on(math_backend, tensors | {"attn_mask": mask, "grad_out": normal(2, 4, 150, 12)})
    assert [verdict.outcome for verdict in found] == ["passed"] * 8


def test_one_bad_row_is_found_among_unmodelled_ones(tensors, verdicts_on, math_backend, in_pieces):
    def subject(q, k, v):
        out = math_backend(q, k, v)
        out[0, 0, 77, 5] += 0.1 * torch.equal(q[0, 0], tensors["q"][1, 3])
        return out

    (failed,) = (verdict for verdict in verdicts_on(subject, tensors) if verdict.outcome != "passed")
    assert failed.mismatch.worst.index == (1, 3, 77, 5)


@pytest.mark.parametrize(
    ("changes", "metadata", "words"),
    [
        ({"v": None}, {}, "needs tensors named q, k and v"),
        ({"masks": normal(90)}, {}, r"holds \['masks'\]"),
        ({"k": normal(2, 3, 90, 8)}, {}, "shapes"),
        ({"v": normal(2, 2, 90, 12).float()}, {}, "v of type float32"),
        ({"q": normal(2, 4, 150, 8).double()}, {}, "q of type float64"),
        ({"mask": normal(91)}, {}, "does not broadcast"),
        ({"grad_out": normal(3)}, {}, "grad_out"),
        ({}, {"is_causal": "maybe"}, "is_causal as 'maybe'"),
        ({}, {"scale": "big"}, "scale as 'big'"),
        ({}, {"scale": "nan"}, "scale as 'nan'"),
        ({}, {"layout": "BLD"}, "layout as 'BLD'"),
        ({"q": normal(2, 4, 150, 8) / 0}, {}, r"\+inf in q, so the result is unspecified"),
        ({"v": normal(2, 2, 90, 12).sqrt()}, {}, "NaN in v"),
        ({"mask": torch.full([90], math.inf)}, {}, r"\+inf in attn_mask"),
        ({"grad_out": normal(2, 4, 150, 12) * 0}, {}, "grad_out of zeros"),
        (dict.fromkeys("qkv", (1, 1, 2, 8)), {"scale": "1e38"}, "past the limit of float32"),
        (dict.fromkeys("qkv", (1, 512, 4, 8)), {}, "looks transposed.*layout=BLHD"),
        (dict.fromkeys("qkv", (512, 1, 4, 8)), {}, "looks transposed.*layout=LBHD"),
        ({"q": (1, 16, 32, 8), "k": (1, 16, 8, 8), "v": (1, 16, 8, 8)}, {}, "looks transposed"),
        ({"q": (1, 1, 4, 8), "k": (1, 90, 2, 8), "v": (1, 90, 2, 8)}, {}, "would fit with the metadata layout=BLHD"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(changes, metadata, words, tensors, verdicts_on):
    changes = {name: normal(*value) if isinstance(value, tuple) else value for name, value in changes.items()}
    with pytest.raises(ValueError, match=words):
        verdicts_on(None, {name: value for name, value in (tensors | changes).items() if value is not None}, metadata)


def test_a_file_of_another_format_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("not tensors")
    with pytest.raises(ValueError, match="cannot be read as safetensors"):
        list(CAPTURE.strata(str(tmp_path / "notes.txt"), SETTINGS))


def drawn(shape, dtype=torch.float32, **offsets):
    generator = torch.Generator().manual_seed(0)
    return {name: (torch.randn(shape, generator=generator) + offsets.get(name, 0)).to(dtype) for name in "qkv"}


@pytest.mark.parametrize(
    ("changes", "supports", "words"),
    [
        ({}, Supports(features=["cross"]), "needs gqa, value_size, which the function does not declare"),
        ({}, Supports(head_sizes=[8]), "head size of 12"),
        ({"mask": normal(150, 1) > 0}, Supports(empty_rows=False), "no visible key"),
        (drawn((1, 1, 2, 513)), None, "past rudnn's limit of 512"),
    ],
)
def test_a_call_that_the_function_does_not_take_is_refused(changes, supports, words, tensors, verdicts_on):
    with pytest.raises(ValueError, match=words):
        verdicts_on(
            None,
            tensors | changes,
            settings=dataclasses.replace(SETTINGS, supports=supports) if supports else RunSettings(),
        )


@pytest.mark.parametrize(("layout", "order"), [("BLHD", (0, 2, 1, 3)), ("sbhd", (2, 0, 1, 3))])
def test_a_stated_layout_gives_the_same_calls(layout, order, tensors, verdicts_on, math_backend):
    tensors |= {"grad_out": normal(2, 4, 150, 12)}
    turned = {name: tensor.permute(order).contiguous() for name, tensor in tensors.items()}
    mask = {"mask": normal(2, 1, 150, 90) > -1}
    expected = verdicts_on(math_backend, tensors | mask)
    assert verdicts_on(math_backend, turned | mask, {"layout": layout}) == expected
    assert {verdict.outcome for verdict in expected} == {"passed"}


def test_decoding_and_a_stated_short_prompt_are_not_taken_for_transposed(verdicts_on, math_backend):
    decoding = drawn((1, 2, 40, 8)) | {"q": normal(1, 8, 1, 8).float()}
    found = verdicts_on(math_backend, decoding) + verdicts_on(math_backend, drawn((1, 8, 3, 8)), {"layout": "BHLD"})
    assert [verdict.outcome for verdict in found] == ["passed"] * 2


def test_gradients_are_checked_on_the_sample(verdicts_on, math_backend, in_pieces):
    def negated(q, k, v):
        out = math_backend(q, k, v)
        return 2 * out.detach() - out

    def nan_in_one_row(q, k, v):
        if q.requires_grad:
            q.register_hook(lambda dq: dq.index_fill(2, torch.tensor([333]), math.nan))
        return math_backend(q, k, v)

    for subject in (negated, nan_in_one_row):
        (verdict,) = verdicts_on(subject, drawn((1, 1, 500, 8)))
        assert verdict.mismatch.output == "dq"


def test_the_sample_reaches_the_only_row_with_a_grad_out(verdicts_on, math_backend, in_pieces):
    grad_out = torch.zeros(1, 1, 500, 8).index_fill(2, torch.tensor([333]), 1)
    (verdict,) = verdicts_on(
        lambda q, k, v: math_backend(q, k, v.detach()), drawn((1, 1, 500, 8)) | {"grad_out": grad_out}
    )
    assert verdict.mismatch.output == "dv"


def test_a_fault_of_the_inference_path_is_seen(tensors, verdicts_on, math_backend):
    found = verdicts_on(lambda *qkv, **options: math_backend(*qkv, **options) * torch.is_grad_enabled(), tensors)
    assert {verdict.outcome for verdict in found} == {"failed"}


@pytest.mark.parametrize(
    ("shift", "offset", "decoy"), [(8, 0, "zeros"), (2, 8, "the mean of V"), (1.5, 50, "the mean of V")]
)
def test_bounds_that_admit_a_decoy_give_no_pass(shift, offset, decoy, verdicts_on, math_backend):
    wide = drawn((1, 2, 128, 64), torch.bfloat16, q=shift, k=shift, v=offset)
    settings = dataclasses.replace(SETTINGS, supports=Supports(gradients=False))
    (verdict,) = verdicts_on(lambda q, k, v: math_backend(q * 0, k, v) * (decoy != "zeros"), wide, settings=settings)
    assert verdict.outcome == "not_run"
    assert f"out misses the strict bound, and {decoy} would meet" in verdict.reason
    assert [verdict.outcome for verdict in verdicts_on(math_backend, wide, settings=settings)] == ["passed"]


def test_a_right_output_does_not_excuse_gradients_of_zero(verdicts_on, math_backend):
    (verdict,) = verdicts_on(
        lambda q, k, v: math_backend(q.detach(), k.detach(), v), drawn((1, 1, 512, 128), torch.bfloat16)
    )
    assert verdict.outcome == "not_run"
    assert "dq misses the strict bound, and zeros would meet the relaxed one" in verdict.reason


def test_a_mask_that_hides_everything_gives_no_pass(tensors, verdicts_on, math_backend):
    found = verdicts_on(math_backend, tensors | {"mask": torch.tensor([True, False]).view(2, 1, 1, 1)})
    assert [verdict.outcome for verdict in found] == ["passed", "not_run"]


def test_the_description_gives_the_axes_and_the_sample(tensors, tmp_path, in_pieces):
    save_file(tensors, tmp_path / "inputs.safetensors")
    text = "\n".join(CAPTURE.describe(str(tmp_path / "inputs.safetensors"), SETTINGS))
    assert "batch 2, heads 4, key heads 2, queries 150, keys 90, head size 8, value size 12" in text
    assert "a sample of about 32 of 150" in text
    assert "of q, k, v, from a random grad_out, set to zero outside the sample" in text
