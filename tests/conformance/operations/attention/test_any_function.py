"""The suite for functions with torch's signature: what it sends, what it accepts and what it says."""

import math

import pytest
import torch

from rudnn_conformance import Supports, check_attention
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import FEATURES


def failures(verdicts):
    return [verdict.mismatch for verdict in verdicts if verdict.outcome == "failed"]


def test_the_math_backend_is_strict_and_few_bounds_are_wide(verdicts, math_backend):
    found = verdicts(math_backend, precision="strict")
    assert {verdict.outcome for verdict in found} == {"passed"}, failures(found)
    assert sum(verdict.wide for verdict in found) < 0.001 * sum(verdict.elements for verdict in found)


def test_eager_bfloat16_is_sent_only_what_it_declares_and_meets_only_relaxed():
    def eager(q, k, v, is_causal=False):
        assert {q.dtype, k.dtype, v.dtype} == {torch.bfloat16}
        assert q.ndim == 4 and q.shape == k.shape == v.shape and q.shape[-1] in (32, 48) and q.numel()
        assert all(
            tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.requires_grad for tensor in (q, k, v)
        )
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & is_causal
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v

    supports = Supports(dtypes=[torch.bfloat16], head_sizes=[32, 48], features=["causal"], gradients=False, layouts=[])
    report = check_attention(eager, supports=supports, device="cpu")
    assert report.passed and report.precision == "relaxed", report


def test_lower_right_without_empty_rows(verdicts, math_backend):
    def lower_right(q, k, v, attn_mask=None, is_causal=False, **options):
        if is_causal:
            attn_mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
        if attn_mask is not None:
            assert (attn_mask if attn_mask.dtype == torch.bool else attn_mask > -math.inf).any(-1).all()
        return math_backend(q, k, v, attn_mask, **options)

    supports = Supports(dtypes="float32", align="lower_right", empty_rows=False, gradients=False)
    assert not failures(verdicts(lower_right, supports=supports))


def test_every_seed_reaches_the_same_strata_with_other_cases(drawn):
    first, second = (drawn(RunSettings(foreign=True, precision="relaxed", seed=seed)) for seed in (0, 1))
    assert {name for name, _ in first} == {name for name, _ in second}
    assert len(set(first) & set(second)) < 10


def causal_mask(q, k, offset):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(offset)


def in_tf32(tensor):
    return tensor + ((tensor.detach().view(torch.int32) & -8192).view(torch.float32) - tensor.detach())


KNOWN_MISTAKES = {
    "lower-right": (
        "causal, fewer queries, float32",
        lambda right, q, k, v, is_causal: right(q, k, v, causal_mask(q, k, k.shape[-2] - q.shape[-2])),
    ),
    "off by one": ("causal, several", lambda right, q, k, v, is_causal: right(q, k, v, causal_mask(q, k, 1))),
    "inverted": ("mask: random", lambda right, q, k, v, attn_mask: right(q, k, v, ~attn_mask)),
    "mean of V": ("empty rows, boolean, float32", lambda right, q, k, v, attn_mask: right(q, k, v, ~attn_mask * -1e30)),
    "base 2": ("plain", lambda right, q, k, v: right(q * math.log(2), k, v)),
    "TF32": ("plain, float32", lambda right, q, k, v: right(in_tf32(q), in_tf32(k), in_tf32(v))),
    "h % Hkv": (
        "3 query heads",
        lambda right, q, k, v, enable_gqa: right(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)),
    ),
}


@pytest.mark.parametrize("words", KNOWN_MISTAKES)
def test_a_known_mistake_is_named_and_no_other(words, verdicts, upcast):
    stratum, mistaken = KNOWN_MISTAKES[words]
    found = failures(verdicts(lambda *arguments, **options: mistaken(upcast, *arguments, **options), stratum))
    assert found and all(len(mismatch.hints) == 1 and words in mismatch.hints[0] for mismatch in found), found


def test_a_small_lean_is_left_to_the_statistics(verdicts, upcast):
    def leaning(q, k, v):
        return upcast(q, k, v, scale=1.01 / math.sqrt(q.shape[-1]))

    (mismatch,) = failures(verdicts(leaning, "statistics of short rows, bfloat16"))
    assert mismatch.check == "statistics"


def test_a_cache_keyed_on_the_tensor_breaks_a_law(verdicts, upcast):
    cache = {}

    def stale(q, k, v, **options):
        return upcast(q, k, v + (cache.setdefault(v, v.detach().clone()) - v.detach()), **options)

    assert [mismatch.check for mismatch in failures(verdicts(stale, "inputs overwritten"))] == ["law"] * 4


def test_a_fault_of_the_inference_path_is_seen(verdicts, upcast):
    assert failures(verdicts(lambda q, k, v: upcast(q, k, v) * (1 if torch.is_grad_enabled() else 1.1), "plain"))


def test_a_sampled_row_is_reported_by_its_own_index(verdicts, upcast):
    def last_row_wrong(q, k, v, **options):
        return upcast(q, k, v, **options) + (torch.arange(q.shape[-2]) == q.shape[-2] - 1)[:, None]

    (mismatch,) = failures(verdicts(last_row_wrong, "long and square, float32"))
    assert mismatch.worst.index[2] > 2048 and str(list(mismatch.worst.index)) in mismatch.message


def test_dropout_is_checked_where_declared(verdicts, math_backend):
    def same_in_every_head(q, k, v, dropout_p):
        kept = torch.rand(q.shape[-2], k.shape[-2]) > dropout_p
        return (
            (q.float() @ k.float().mT / math.sqrt(q.shape[-1])).softmax(-1) * kept / (1 - dropout_p) @ v.float()
        ).to(q.dtype)

    supports, state = Supports(features=FEATURES), torch.get_rng_state()
    assert not failures(verdicts(math_backend, "dropout", supports=supports))
    (mismatch,) = failures(verdicts(same_in_every_head, "dropout is random", supports=supports))
    assert "apart" in mismatch.message
    assert torch.equal(torch.get_rng_state(), state)
