"""`always`, `length_multiple` and `max_queries`: calls keep to them, a right function passes, and faults are found."""

import dataclasses
import functools
import json

import pytest
import torch

from rudnn_conformance import Supports, _operations, check_attention, check_paged_attention, check_softmax
from rudnn_conformance._cases.supports import SERVING_FEATURES
from rudnn_conformance._check.batches import cost_of, drawn_cases
from rudnn_conformance._check.case_file import document, read_case
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention.faults.serving import correct
from rudnn_conformance.suite import RunSettings

DENSE, PACKED, PAGED = "attention", "varlen_attention", "paged_attention"
CORE = correct.CORES["in float64"]
FORMS = {DENSE: correct.dense, PACKED: correct.packed, PAGED: correct.paged}
SMALL = {"dtypes": "float32", "head_sizes": [8, 16], "layouts": ["sliced"], "align": "lower_right"}
KEYWORDS = {"is_causal": "causal", "alibi_slopes": "alibi", "return_lse": "lse", "cu_seqlens_q": "ragged"}


def settings_of(**declared):
    return RunSettings(foreign=True, precision="strict", supports=Supports(**SMALL | declared))


def features_and_lengths(key, arguments, options):
    q, k, v, *rest = arguments
    if key == DENSE:
        heads, lengths = (q.shape[-3], k.shape[-3]), [[q.shape[-2]], [k.shape[-2]], options.get("key_lengths", [])]
    elif key == PACKED:
        heads, lengths = (q.shape[1], k.shape[1]), [edges.diff().tolist() for edges in rest[:2]]
    else:
        starts = options.get("cu_seqlens_q")
        heads, lengths = (q.shape[1], k.shape[2]), [[q.shape[2]] if starts is None else starts.diff(), rest[1]]
    found = {KEYWORDS.get(name, name): True for name in options}
    found |= {"gqa": heads[0] > heads[1], "value_size": q.shape[-1] != v.shape[-1]}
    found |= {"cross": key != PAGED and lengths[0] != lengths[1]}
    if "attn_mask" in options:
        found["mask" if options["attn_mask"].dtype == torch.bool else "bias"] = True
    return {name for name, holds in found.items() if holds}, [int(length) for part in lengths for length in part]


def picky(key, supports, seen):
    """A right function that fails on any call outside its declarations."""

    def function(*arguments, **options):
        features, lengths = features_and_lengths(key, arguments, options)
        assert features >= {*supports.always}, features
        assert not any(length % supports.length_multiple for length in lengths), lengths
        if supports.max_queries:
            assert max(lengths[: -len(arguments[4])]) <= supports.max_queries, lengths
        seen.update(lengths)
        return FORMS[key](CORE, *arguments, **options)

    return function


SHAPES = ["causal", "gqa", "cross", "value_size", "empty"]
DECLARATIONS = [
    (DENSE, {"always": ["causal", "scale"], "length_multiple": 24, "features": [*SHAPES, "key_lengths"]}),
    (DENSE, {"always": ["gqa", "cross", "value_size", "bias"], "length_multiple": 4, "features": ["empty"]}),
    (DENSE, {"always": ["mask"], "features": ["cross", "gqa"], "empty_rows": False}),
    (DENSE, {"always": SERVING_FEATURES, "features": SHAPES, "empty_rows": False}),
    (PACKED, {"always": ["causal", "cross", "gqa", "sinks"], "length_multiple": 8, "features": SHAPES}),
    (PAGED, {"always": ["causal", "ragged", "window"], "length_multiple": 8, "features": SHAPES, "page_sizes": [3]}),
    (PAGED, {"max_queries": 1, "features": [*SHAPES, "ragged", "window", "sinks", "lse"], "page_sizes": [16]}),
    (PAGED, {"max_queries": 4, "length_multiple": 2, "features": [*SHAPES, "ragged"], "page_sizes": [16]}),
]


@pytest.mark.parametrize(("key", "declared"), DECLARATIONS)
def test_every_call_fits_and_a_right_function_passes(key, declared):
    settings, operation, seen = settings_of(**declared), _operations.operation(key), set()
    cases = [case for case in drawn_cases(operation, settings) if cost_of(case) < 2**23]
    with_laws = {case.law: case for case in sorted(cases, key=cost_of, reverse=True)}.values()
    function = picky(key, settings.supports, seen)
    verdicts = [judge(operation, case, settings, function) for case in [*cases[:: len(cases) // 30], *with_laws]]
    assert [verdict.mismatch or verdict.reason for verdict in verdicts if verdict.outcome != "passed"] == []
    assert len(seen) > 3


def test_whole_tiles_stay_cheap_and_varied():
    cases = drawn_cases(_operations.operation(DENSE), settings_of(always=["causal"], length_multiple=128, layouts=[]))
    assert all(case.causal and not case.queries % 128 and not case.keys % 128 for case in cases)
    assert not any(case.mask or case.bias for case in cases)
    several = [case for case in cases if case.gradients and case.queries == case.keys > 128]
    assert len(several) > 10
    assert any(case.queries < case.keys for case in cases) and any(case.queries > case.keys for case in cases)
    assert sum(case.batch * case.heads * case.queries * case.keys for case in cases) / len(cases) < 2**20


def tiled(q, k, v, is_causal, *, hidden=0):
    """With `hidden`, the second tile of queries misses so many keys."""
    assert is_causal and q.shape[2] % 32 == 0
    keep = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    keep[32:, :hidden] = False
    return torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), keep).to(q.dtype)


def test_a_failure_shrinks_within_the_declarations_and_the_verdict_names_them():
    supports = Supports(**SMALL, features=[], gradients=False, always="is_causal", length_multiple=32)
    report = check_attention(functools.partial(tiled, hidden=1), supports=supports, fail_fast=True)
    (finding,) = report.failures
    assert (finding.mismatch.check, finding.case.queries, finding.case.keys) == ("bound", 64, 64)
    assert "calls without causal, lengths that are not multiples of 32." in report.verdict()


def test_a_decoding_kernel_meets_every_kind_of_row():
    def starts_at_zero(q, k, v, table, lengths):
        """Its running maximum does, so a row of low scores underflows."""
        assert q.shape[2] == 1
        out, lse = correct.paged(CORE, q, k, v, table, lengths, return_lse=True)
        return out.masked_fill(lse[..., None] < -104, 0)

    settings, operation = settings_of(features=[], max_queries=1, page_sizes=[16]), _operations.operation(PAGED)
    cases = [case for case in drawn_cases(operation, settings) if case.scores == "levels"]
    assert {judge(operation, case, settings, starts_at_zero).mismatch.check for case in cases} == {"bound"}
    report = check_paged_attention(starts_at_zero, supports=settings.supports, fail_fast=True)
    assert "items with more than 1 query" in report.verdict()


def test_a_case_file_keeps_the_declarations(tmp_path):
    settings = settings_of(always=["causal", "window"], length_multiple=16, max_queries=32)
    operation = _operations.operation(PAGED)
    case, file = operation.case_type(), tmp_path / "case.json"
    file.write_text(json.dumps(document(SuiteRun(operation.name, settings, "a:b"), case)))
    assert read_case(str(file), "cpu")[0].settings.supports == settings.supports


def test_dropout_is_found_through_calls_that_fit():
    def function(q, k, v, is_causal, sinks, dropout_p=0.0):
        scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
        weights = torch.cat([scores, sinks.double()[:, None, None].expand(*q.shape[:3], 1)], -1).softmax(-1)
        return (torch.dropout(weights[..., :-1], dropout_p, True) @ v.double()).to(q.dtype)

    settings, operation = settings_of(features=["dropout"], always=["causal", "sinks"]), _operations.operation(DENSE)
    cases = [case for case in drawn_cases(operation, settings) if case.dropout_p]
    assert "independent dropout" in {case.law for case in cases}
    assert {judge(operation, case, settings, function).outcome for case in cases} == {"passed"}


def test_other_operations_refuse_them():
    with pytest.raises(ValueError, match="do not apply to softmax"):
        check_softmax(torch.softmax, supports=Supports(length_multiple=16))


def test_flash_attn_keeps_its_own_defaults():
    supports = Supports(always=["window"], length_multiple=64).with_signature("flash_attn")
    assert supports.features == ("causal", "scale", "gqa", "cross", "window")
    assert "features" not in supports.explicit
    assert dataclasses.replace(supports, gradients=False).always == ("window",)


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"always": ["empty"]}, "always got 'empty'; accepted are mask, bias, causal"),
        ({"always": ["causal", "mask"]}, "never sent with is_causal"),
        ({"always": ["causal"], "features": ["bias"]}, "'bias' cannot be declared"),
        ({"always": ["mask", "window"], "empty_rows": False}, "may hide a whole row"),
        ({"always": ["value_size"], "head_sizes": [64]}, "two sizes or more"),
        ({"always": ["sinks"], "signature": "flash_attn"}, "no way to send"),
        ({"always": ["key_lengths"], "signature": "flash_attn"}, "flash_attn_func has no way"),
        ({"always": ["ragged"]}, "dense attention has no way"),
        ({"max_queries": 1}, "for a paged cache, not dense attention"),
        ({"max_queries": 1, "length_multiple": 16}, "no multiple of length_multiple"),
        *(({"max_queries": bad}, "an integer from 1 up") for bad in (0, -1, 1.0, "1", True)),
        *(({"length_multiple": bad}, "an integer from 1 to 1024") for bad in (0, -128, 1025, 1.5, "128", True)),
    ],
)
def test_senseless_declarations_are_refused(declared, words):
    with pytest.raises(ValueError, match=words):
        check_attention(tiled, supports=Supports(**declared))


def test_the_plainest_lengths_of_a_paged_call_do_not_set_a_failure_apart():
    paged = _operations.operation(PAGED).case_type
    assert paged(key_lengths="last full").traits() < paged(key_lengths="ragged").traits()
