"""Serving features, packed sequences and paged caches, for anyone's function."""

import dataclasses
import functools
import json
import math

import pytest
import torch

import rudnn
import rudnn_conformance
from rudnn_conformance import Supports, _operations
from rudnn_conformance._cases.supports import FEATURES, SERVING_FEATURES
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._check.case_file import document, read_case
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._faults import catalogue
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention.cases import VarlenCase
from rudnn_conformance._operations.attention.faults.serving import correct
from rudnn_conformance.suite import RunSettings

DENSE, PACKED, PAGED = KEYS = ("attention", "varlen_attention", "paged_attention")
CORE = correct.CORES["in float64"]
RIGHT = {
    key: functools.partial(form, CORE)
    for key, form in zip(KEYS, (correct.dense, correct.packed, correct.paged), strict=True)
}
SMALL = {"dtypes": "float32", "head_sizes": [8], "layouts": []}


def settings_of(**declared):
    return RunSettings(foreign=True, precision="strict", supports=Supports(**SMALL | declared))


@functools.cache
def drawn(key, settings, stratum=""):
    operation = _operations.operation(key)
    chosen = [each for each in operation.strata(settings) if stratum in each.name]
    batches = draw_batches(dataclasses.replace(operation, strata=lambda _: chosen), settings)
    return [(batch.stratum.name, draw.case) for batch in batches for draw in batch.draws]


def small_cases(key, settings, stratum=""):
    found = [case for _, case in drawn(key, settings, stratum)]
    return [case for case in found if case.batch * case.heads * case.queries * case.keys < 12_000 and case.batch < 9]


def calls(key, settings, step=1):
    """The arguments of each small case's first call."""
    seen = []

    def declines(*arguments, **options):
        seen.append((arguments, options))
        raise NotImplementedError

    for case in small_cases(key, settings)[::step]:
        judge(_operations.operation(key), dataclasses.replace(case, gradients=()), settings, declines)
    return seen


def failures(key, function, settings, cases):
    assert cases
    verdicts = [judge(_operations.operation(key), case, settings, function) for case in cases]
    assert {verdict.outcome for verdict in verdicts} <= {"passed", "failed"}
    return [verdict.mismatch for verdict in verdicts if verdict.mismatch]


@pytest.mark.parametrize(
    ("key", "features", "keywords"),
    [
        (DENSE, ["sinks", "key_lengths", "cross"], {"sinks", "key_lengths"}),
        (PACKED, ["window", "lse", "mask", "key_lengths"], {"window", "return_lse"}),
        (PAGED, ["alibi", "softcap", "dropout"], {"alibi_slopes", "softcap"}),
    ],
)
def test_only_declared_keywords_are_sent(key, features, keywords):
    sent = [options for _, options in calls(key, settings_of(features=features), step=3)]
    assert set().union(*sent) == keywords
    assert {} in sent
    assert not any(value is None or value is False for options in sent for value in options.values())


def test_no_serving_feature_is_a_default():
    assert not {*SERVING_FEATURES, "ragged"} & {*Supports().features}
    assert not any(case.is_served for _, case in drawn(DENSE, settings_of()))


def test_a_paged_call_is_valid():
    settings = settings_of(features=["ragged", "causal"], page_sizes=[3, 16], empty_rows=False)
    sent = calls(PAGED, settings, step=2)
    assert {arguments[1].shape[1] for arguments, _ in sent} == {3, 16}
    assert {"cu_seqlens_q" in options for _, options in sent} == {True, False}
    for (q, k, v, table, lengths), options in sent:
        counts = options["cu_seqlens_q"].diff() if "cu_seqlens_q" in options else torch.tensor([q.shape[2]])
        assert table.dtype == lengths.dtype == torch.int32
        assert table.min() >= 0 and table.max() < len(k)
        assert k.isfinite().all() and v.isfinite().all()
        assert (counts >= 1).all() and (counts <= lengths).all() and lengths.max() <= table.shape[1] * k.shape[1]
        assert q.ndim == 4 or (counts.max(), counts.sum()) == (options["max_seqlen_q"], len(q))


def test_a_packed_call_is_valid():
    for (q, k, _, *starts, most_q, most_k), _ in calls(PACKED, settings_of(features=["cross"]), step=2):
        for tensor, edges, most in zip((q, k), starts, (most_q, most_k), strict=True):
            assert (edges.dtype, edges[0], edges[-1], edges.diff().max()) == (torch.int32, 0, len(tensor), most)
            assert edges.diff().min() > 0 and tensor.isfinite().all()


@pytest.mark.parametrize("key", KEYS)
def test_no_row_is_empty_unless_that_is_declared(key):
    def insists_on_keys(*arguments, **options):
        out, lse = RIGHT[key](*arguments, **options | {"return_lse": True})
        assert lse.isfinite().all()
        return out

    features = ["causal", "cross", "window", "key_lengths", "mask", "ragged"]
    settings = settings_of(features=features, empty_rows=False, gradients=False, align="lower_right")
    cases = [case for case in small_cases(key, settings) if (case.window or case.causal) and not case.law]
    assert not failures(key, insists_on_keys, settings, cases[:: len(cases) // 30])


@pytest.mark.parametrize(
    ("name", "stratum"),
    [
        ("serving attention: the cap comes after the bias", "softcap, a bias"),
        ("serving attention: causal ALiBi is measured from the first query, beside sinks", "alibi, sinks, causal"),
        ("packed attention: equal totals are taken for self-attention", "in reverse"),
        ("paged attention: a tile of keys reads past the block table", "3 full pages of 16"),
        ("paged attention: a chunk skips the cached tiles", "a chunk of a prompt, sinks, causal"),
        ("paged attention: the table is cached by address", "overwritten"),
        ("paged attention: an item without queries is not counted", "an item without queries, causal True"),
    ],
)
def test_a_stratum_catches_its_fault_and_passes_the_sound_function(name, stratum):
    subject = catalogue.by_name()[name]
    key = subject.suite.removeprefix("scaled_dot_product_")
    settings = RunSettings(foreign=True, supports=dataclasses.replace(subject.supports, **SMALL))
    cases = [case for _, case in drawn(key, settings, stratum)]
    with subject.active() as function:
        assert failures(key, function, settings, cases)
    assert not failures(key, subject.sound, settings, cases)


@pytest.mark.parametrize("key", [PACKED, PAGED])
@pytest.mark.parametrize("stratum", ["one query on average", "a few queries on average"])
def test_the_number_of_tokens_does_not_tell_the_lengths(key, stratum):
    def evened(starts):
        each, rest = divmod(int(starts[-1]), len(starts) - 1)
        assert not rest and (each == 1) == stratum.startswith("one")
        return torch.arange(len(starts), dtype=torch.int32) * each

    def shares_tokens_evenly(q, k, v, starts_or_table, *others, **options):
        if key == PACKED:
            return RIGHT[key](q, k, v, evened(starts_or_table), *others, **options)
        options["cu_seqlens_q"] = evened(options["cu_seqlens_q"])
        return RIGHT[key](q, k, v, starts_or_table, *others, **options)

    features = ["causal", "cross", "ragged", "empty"]
    settings = settings_of(features=features, empty_rows=False, gradients=False, align="lower_right")
    cases = [case for _, case in drawn(key, settings, stratum)]
    assert [each.check for each in failures(key, shares_tokens_evenly, settings, cases)] == ["bound"] * len(cases)
    assert not failures(key, RIGHT[key], settings, cases)


@pytest.mark.parametrize("key", [PACKED, PAGED])
def test_a_call_has_more_than_256_sequences(key):
    def stops_at_256(*arguments, **options):
        out = RIGHT[key](*arguments, **options)
        out[arguments[3][256] if key == PACKED else 256 :] = 0
        return out

    settings = settings_of(features=[])
    cases = [case for _, case in drawn(key, settings, "260 sequences")]
    assert failures(key, stops_at_256, settings, cases)
    assert not failures(key, RIGHT[key], settings, cases)


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(("feature", "keyword"), [("alibi", "alibi_slopes"), ("sinks", "sinks")])
@pytest.mark.parametrize("stratum", ["padded groups", "large groups"])
def test_a_head_is_found_in_a_group_that_fills_no_tile(key, feature, keyword, stratum):
    def counts_the_padding(q, k, *others, **options):
        heads = torch.arange(q.shape[1])
        group = len(heads) // k.shape[2 if key == PAGED else 1]
        padded = heads // group * 2 ** math.ceil(math.log2(group)) + heads % group
        return RIGHT[key](q, k, *others, **options | {keyword: options[keyword][..., padded % len(heads)]})

    settings = settings_of(features=["causal", "cross", "gqa", feature], align="lower_right")
    cases = [case for _, case in drawn(key, settings, f"{feature}, {stratum}")]
    assert [each.check for each in failures(key, counts_the_padding, settings, cases)] == ["bound", "bound"]
    assert not failures(key, RIGHT[key], settings, cases)


@pytest.mark.parametrize("key", KEYS)
def test_a_tile_of_heads_must_end_with_its_group(key):
    def takes_whole_tiles(q, k, v, *others, **options):
        heads, axis = torch.arange(q.shape[1]), 2 if key == PAGED else 1
        owners = heads // 16 // math.ceil(len(heads) / k.shape[axis] / 16)
        return RIGHT[key](q, k.index_select(axis, owners), v.index_select(axis, owners), *others, **options)

    settings = settings_of(features=["cross", "gqa"], gradients=False)
    cases = [case for _, case in drawn(key, settings, "two large groups")]
    assert [each.check for each in failures(key, takes_whole_tiles, settings, cases)] == ["bound", "bound"]
    assert not failures(key, RIGHT[key], settings, cases)


@pytest.mark.parametrize(("key", "stratum"), [(DENSE, "zero"), (PACKED, "without keys"), (PAGED, "zero")])
def test_an_item_without_keys_has_its_sink_as_its_lse(key, stratum):
    def leaves_early(*arguments, **options):
        out, lse = RIGHT[key](*arguments, **options)
        if key == PACKED:
            lse[(arguments[4].diff() == 0).repeat_interleave(arguments[3].diff())] = -math.inf
        else:
            lse[(options["key_lengths"] if key == DENSE else arguments[4]) == 0] = -math.inf
        return out, lse

    features = ["cross", "empty", "key_lengths", "sinks", "lse"]
    settings = settings_of(features=features, gradients=False, align="lower_right")
    cases = [case for _, case in drawn(key, settings, f"{stratum}, with sinks")]
    assert [each.output for each in failures(key, leaves_early, settings, cases)] == ["lse"]
    assert not failures(key, RIGHT[key], settings, cases)


def sequence_lengths(key, arguments, options):
    """(queries, keys) of each item."""
    q, k, _, *rest = arguments
    if key == PACKED:
        return [*zip(rest[0].diff().tolist(), rest[1].diff().tolist(), strict=True)]
    keys = rest[1] if key == PAGED else options.get("key_lengths", [k.shape[2]] * len(q))
    queries = options["cu_seqlens_q"].diff() if "cu_seqlens_q" in options else [q.shape[2]] * len(q)
    return [(int(count), int(length)) for count, length in zip(queries, keys, strict=True)]


def decodes(lengths, fewest=1, most=math.inf):
    return any(queries == 1 and fewest <= keys <= most for queries, keys in lengths)


# What brings out each fault of a kernel that splits its rows, or has a path of its own for decoding items.
TRIGGERS = {
    "whole splits": lambda lengths, _: decodes(lengths, 1024, 1024),
    "both sides of a split": lambda lengths, _: any(1024 < keys < 1023 + queries for queries, keys in lengths),
    "beside long": lambda lengths, _: decodes(lengths, most=1) and decodes(lengths, 1025),
    "with every feature": lambda lengths, options: (
        decodes(lengths, 11) and max(lengths)[0] > 16 and "window" in options
    ),
    "long": lambda lengths, _: decodes(lengths, 1025) and max(lengths)[0] > 16,
    "over their edge": lambda lengths, options: any(0 < keys % 128 <= options["window"][0] for _, keys in lengths),
}


@pytest.mark.parametrize(
    ("key", "stratum"),
    [
        *((key, stratum) for key in KEYS for stratum in ("whole splits", "both sides of a split", "beside long")),
        *((key, stratum) for key in (PACKED, PAGED) for stratum in ("with every feature", "long")),
        (PAGED, "over their edge"),
    ],
)
def test_a_fault_of_decoding_is_brought_out(key, stratum):
    def faulty(*arguments, **options):
        return RIGHT[key](*arguments, **options) * (
            1 + TRIGGERS[stratum](sequence_lengths(key, arguments, options), options)
        )

    features = ["causal", "cross", "ragged", "key_lengths", "window"]
    settings = settings_of(features=features, gradients=False, empty_rows=False, align="lower_right", page_sizes=[128])
    cases = [case for _, case in drawn(key, settings, stratum)]
    assert {each.check for each in failures(key, faulty, settings, cases)} == {"bound"}
    assert not failures(key, RIGHT[key], settings, cases)


def test_a_decode_step_in_a_padded_group_sees_its_keys_if_aligned_upper_left():
    cases = drawn(DENSE, settings_of(features=["causal", "cross", "gqa", "alibi"]), "padded groups")
    assert [case.causal for _, case in cases] == [False, False]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("window", [(4094, 0), (4096, 0)])
def test_one_key_in_thousands_shows_in_bfloat16(key, window):
    def off_by_one(*arguments, **options):
        return RIGHT[key](*arguments, **options | {"window": window})

    supports = Supports(dtypes="bfloat16", head_sizes=[16], features=["causal", "cross", "window"], align="lower_right")
    settings = RunSettings(foreign=True, precision="relaxed", supports=supports)
    cases = [case for _, case in drawn(key, settings, "window, of 4095")]
    assert [each.check for each in failures(key, off_by_one, settings, cases)] == ["bound", "bound"]
    assert not failures(key, RIGHT[key], settings, cases)


def test_the_last_key_of_a_long_row_shows_in_bfloat16():
    def drops_it(q, k, v, table, lengths):
        return RIGHT[PAGED](q, k, v, table, lengths - 1)

    settings = RunSettings(foreign=True, precision="relaxed", supports=Supports(dtypes="bfloat16", features=[]))
    cases = [case for _, case in drawn(PAGED, settings, "splits with a remainder")]
    assert [each.check for each in failures(PAGED, drops_it, settings, cases)] == ["bound"]
    assert not failures(PAGED, RIGHT[PAGED], settings, cases)


def test_the_verdict_names_what_was_declined_and_misses_no_paged_gradients():
    def without_sinks(q, k, *others, **options):
        if "sinks" in options or k.shape[1] == 4:
            raise NotImplementedError
        return RIGHT[PAGED](q, k, *others, **options)

    def few(settings):
        return [
            stratum for stratum in paged.strata(settings) if "full pages" in stratum.name or "sinks" in stratum.name
        ]

    paged = _operations.operation(PAGED)
    settings = settings_of(features=["sinks"], page_sizes=[4, 16], gradients=True)
    report = run_suite(dataclasses.replace(paged, strata=few), settings, without_sinks)
    assert report.verdict().startswith("INCOMPLETE")
    assert "sinks, page size 4" in report.verdict()
    assert "gradients" not in report.verdict()


def test_a_hint_names_the_other_alignment():
    case = VarlenCase(queries=2, keys=5, causal=True)
    (mismatch,) = failures(PACKED, RIGHT[PACKED], settings_of(), [case])
    assert any("declare align='lower_right'" in hint for hint in mismatch.hints)


@pytest.mark.kernels
def test_a_function_that_names_align_is_sent_the_declared_one():
    case = VarlenCase(queries=2, keys=5, causal=True, align="lower_right")
    for function in (rudnn.varlen_attention, RIGHT[PACKED]):
        assert not failures(PACKED, function, settings_of(align="lower_right"), [case])


def _from_flash(softmax_scale=None, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    window = tuple(None if side == -1 else side for side in window_size)
    return {"scale": softmax_scale, "window": window, "softcap": softcap, "alibi_slopes": alibi_slopes}


def flash_attn_func(q, k, v, causal=False, return_attn_probs=False, **options):
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    by_head = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, lse = RIGHT[DENSE](*by_head, is_causal=causal, return_lse=True, **_from_flash(**options))
    return (out.transpose(1, 2), lse.nan_to_num(neginf=math.inf), None) if return_attn_probs else out.transpose(1, 2)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, return_attn_probs=False, **options
):
    given = _from_flash(**options)
    out, lse = RIGHT[PACKED](q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal, return_lse=True, **given)
    return (out, lse.T.nan_to_num(neginf=math.inf), None) if return_attn_probs else out


def flash_attn_with_kvcache(q, k, v, *, cache_seqlens, block_table, causal=False, return_softmax_lse=False, **options):
    assert q.is_contiguous()
    given = _from_flash(**options)
    out, lse = RIGHT[PAGED](
        q.transpose(1, 2), k, v, block_table, cache_seqlens, causal=causal, return_lse=True, **given
    )
    return (out.transpose(1, 2), lse.nan_to_num(neginf=math.inf)) if return_softmax_lse else out.transpose(1, 2)


@pytest.mark.parametrize(
    ("key", "function"), [(DENSE, flash_attn_func), (PACKED, flash_attn_varlen_func), (PAGED, flash_attn_with_kvcache)]
)
def test_flash_attention_needs_no_adapter(key, function):
    def wider_window(*arguments, window_size, **options):
        return function(*arguments, window_size=(window_size[0] + 1, window_size[1]), **options)

    features = ["causal", "scale", "gqa", "cross", "window", "softcap", "alibi", "lse", "key_lengths"]
    settings = settings_of(features=features, signature="flash_attn")
    cases = [case for part in ("all at once", "lse, rows", "overwritten") for case in small_cases(key, settings, part)]
    cases += [case for _, case in drawn(key, settings, "grows")]
    assert not failures(key, function, settings, cases)
    assert failures(key, wider_window, settings, small_cases(key, settings, "window, causal")[:1])


def test_a_case_file_keeps_the_signature_and_page_sizes(tmp_path):
    supports = Supports(page_sizes=[256]).with_signature("flash_attn")
    run = SuiteRun(PACKED, RunSettings(foreign=True, supports=supports), "kernels:attention")
    (path := tmp_path / "case.json").write_text(json.dumps(document(run, VarlenCase())))
    assert read_case(str(path), "cpu")[0].settings.supports == supports
    assert (supports.align, supports.explicit) == ("lower_right", {"page_sizes"})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"page_sizes": [0]}, "page_sizes got"),
        ({"signature": "flash"}, "accepted are flash_attn"),
        ({"signature": "flash_attn", "features": FEATURES}, "'mask', which the signature flash_attn"),
    ],
)
def test_a_bad_declaration_is_refused(declared, message):
    with pytest.raises(ValueError, match=message):
        Supports(**declared)


def test_the_signature_is_for_attention_alone():
    with pytest.raises(ValueError, match="does not apply to softmax"):
        rudnn_conformance.check_softmax(torch.softmax, signature="flash_attn")
