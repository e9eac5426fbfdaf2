"""Attention on tensors from a file."""

import pytest
import torch
from safetensors.torch import save_file

from rudnn_conformance._engine.batches import draw_batches
from rudnn_conformance._engine.judge import judge
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._engine.suite import Suite
from rudnn_conformance._suites.attention import CAPTURED, captured, captured_strata

SCOPE = Scope(foreign=True, precision="relaxed")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


@pytest.fixture
def tensors():
    return {"q": normal(2, 4, 150, 8), "k": normal(2, 2, 90, 8), "v": normal(2, 2, 90, 12)}


@pytest.fixture
def verdicts_on(tmp_path):
    def judge_file(subject, tensors, metadata=None):
        path = str(tmp_path / "inputs.safetensors")
        save_file(tensors, path, metadata)
        suite = Suite(CAPTURED.name, CAPTURED.case_type, lambda scope: captured_strata(path, scope), CAPTURED.check)
        return [judge(suite, draw.case, SCOPE, subject) for batch in draw_batches(suite, SCOPE) for draw in batch.draws]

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
        ({"q": normal(2, 4, 150, 8).double()}, {}, "q of type F64"),
        ({"mask": normal(91)}, {}, "does not broadcast"),
        ({"grad_out": normal(3)}, {}, "grad_out"),
        ({}, {"is_causal": "maybe"}, "is_causal as 'maybe'"),
        ({}, {"scale": "big"}, "scale as 'big'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(changes, metadata, words, tensors, verdicts_on):
    with pytest.raises(ValueError, match=words):
        verdicts_on(None, {name: value for name, value in (tensors | changes).items() if value is not None}, metadata)


def test_a_file_of_another_format_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("not tensors")
    with pytest.raises(ValueError, match="cannot be read as safetensors"):
        list(captured_strata(str(tmp_path / "notes.txt"), SCOPE))
