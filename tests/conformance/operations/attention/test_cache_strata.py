"""float8 caches, latent caches and large heads, for anyone's function."""

import dataclasses
import functools

import pytest
import torch

import rudnn
from rudnn_conformance import Supports, _operations
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._faults import catalogue
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance._operations.attention.faults.serving import correct
from rudnn_conformance.suite import RunSettings

PAGED = _operations.named("paged_attention")
RIGHT = functools.partial(correct.paged, correct.CORES["in float64"])
FLOAT8 = PagedCase(dtype="bfloat16", float8="e4m3", batch=2, key_heads=3, queries=2, keys=40, key_lengths="ragged")


def settings_of(**declared):
    return RunSettings(foreign=True, precision="strict", supports=Supports(**{"layouts": []} | declared))


def drawn(settings, stratum, suite=PAGED):
    chosen = [each for each in suite.strata(settings) if stratum in each.name]
    batches = draw_batches(dataclasses.replace(suite, strata=lambda _: chosen), settings)
    cases = [draw.case for batch in batches for draw in batch.draws]
    assert cases
    return cases


def outcomes(function, settings, cases, suite=PAGED):
    return {judge(suite, case, settings, function, classify=False).outcome for case in cases}


def test_they_are_sent_only_if_declared():
    usual = settings_of(features=["ragged", "causal", "gqa", "value_size"])
    assert not [each for each in PAGED.strata(usual) if any(word in each.name for word in ("e4m3", "e5m2", "latent"))]
    assert max(case.head_size for case in drawn(usual, "head size")) == 256
    assert "float8_cache" not in Supports().features


def test_a_declared_size_above_512_is_a_latent_cache_with_one_key_head():
    def insists(q, k_cache, v_cache, *others, **options):
        assert (q.shape[-1], k_cache.shape[2:], v_cache.shape[2:]) == (576, (1, 576), (1, 512))
        assert (v_cache.data_ptr(), v_cache.stride()) == (k_cache.data_ptr(), k_cache.stride())
        return RIGHT(q, k_cache, v_cache, *others, **options)

    settings = settings_of(dtypes=["bfloat16"], head_sizes=[576], page_sizes=[16], features=["gqa"])
    assert outcomes(insists, settings, drawn(settings, "pages of 16") + drawn(settings, "overwritten")) == {"passed"}


def test_always_sends_no_other_cache_and_no_float32():
    settings = settings_of(always=["float8_cache"], head_sizes=[16], page_sizes=[16], features=["causal"])
    cases = drawn(settings, "scores: ")
    assert all(case.float8 and case.dtype != "float32" for case in cases)
    assert outcomes(RIGHT, settings, cases[::3]) == {"passed"}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"head_sizes": [577]}, "integers from 1 to 576"),
        ({"always": ["float8_cache"], "dtypes": ["float32", "float16"]}, "q must be half precision"),
    ],
)
def test_a_bad_declaration_is_refused(declared, message):
    with pytest.raises(ValueError, match=message):
        Supports(**declared)


@pytest.mark.parametrize(
    ("name", "stratum"),
    [
        ("paged attention: k_scale comes after the cap", "e4m3 caches, softcap"),
        ("paged attention: V's subnormals are flushed", "e5m2 caches, subnormals"),
        ("paged attention: the scales are cached by address", "e4m3 caches, overwritten"),
        ("paged attention: the scaled keys are rounded to half precision", "e4m3 caches, the LSE"),
        ("latent attention: the last 64 channels are left out of the scores", "16 heads"),
        ("attention with large heads: channels past 256 are left out of the scores", "head size 512, decoding"),
    ],
)
def test_a_stratum_catches_its_fault_and_passes_the_sound_function(name, stratum):
    subject = catalogue.by_name()[name]
    suite = _operations.named(subject.suite)
    settings = RunSettings(foreign=True, precision=subject.precision, supports=subject.supports)
    cases = drawn(settings, stratum, suite)
    with subject.active() as function:
        assert "failed" in outcomes(function, settings, cases, suite)
    assert outcomes(subject.sound, settings, cases, suite) == {"passed"}


@pytest.mark.parametrize("stratum", ["decoding", "a long cache", "a chunk of a prompt"])
def test_each_kind_of_step_shows_a_scale_that_is_taken_by_query_head(stratum):
    def by_query_head(q, *others, k_scale, v_scale, **options):
        group = q.shape[1] // len(v_scale)
        scales = v_scale.repeat(group)[:, None, None]
        return (RIGHT(q, *others, k_scale=k_scale, v_scale=torch.ones(()), **options) * scales).to(q.dtype)

    settings = settings_of(features=["float8_cache", "gqa"], dtypes=["bfloat16"])
    assert outcomes(by_query_head, settings, drawn(settings, f"e4m3 caches, {stratum}")) == {"failed"}


def test_a_hint_names_the_scale_that_is_misread():
    def first_head_only(*arguments, v_scale, **options):
        return RIGHT(*arguments, v_scale=v_scale[0], **options)

    verdict = judge(PAGED, FLOAT8, settings_of(features=["float8_cache"]), first_head_only)
    assert "Every head takes the first one's v_scale." in verdict.mismatch.hints


@pytest.mark.parametrize("scales", ["by head", "one"])
def test_flash_attention_gets_a_scale_for_each_item_and_head(scales):
    def flash_attn_with_kvcache(q, k, v, *, cache_seqlens, block_table, k_descale, v_descale):
        assert k_descale.shape == v_descale.shape == (2, 3) and k.dtype == torch.float8_e4m3fn
        by_head = RIGHT(q.transpose(1, 2), k, v, block_table, cache_seqlens, k_scale=k_descale[0], v_scale=v_descale[1])
        return by_head.transpose(1, 2)

    settings = settings_of(features=["float8_cache"], signature="flash_attn")
    assert outcomes(flash_attn_with_kvcache, settings, [dataclasses.replace(FLOAT8, cache_scales=scales)]) == {"passed"}


@pytest.mark.parametrize(("misread", "outcome"), [("", "passed"), ("k", "failed"), ("v", "failed")])
def test_flash_attentions_scales_differ_from_item_to_item(misread, outcome):
    def flash_attn_with_kvcache(q, k, v, *, cache_seqlens, block_table, k_descale, v_descale):
        outs = []
        for item in range(len(q)):
            k_scale, v_scale = k_descale[0 if misread == "k" else item], v_descale[0 if misread == "v" else item]
            queries, table, lengths = (each[item, None] for each in (q.transpose(1, 2), block_table, cache_seqlens))
            outs.append(RIGHT(queries, k, v, table, lengths, k_scale=k_scale, v_scale=v_scale))
        return torch.cat(outs).transpose(1, 2)

    settings = settings_of(features=["float8_cache", "gqa"], signature="flash_attn", dtypes=["bfloat16"])
    assert outcomes(flash_attn_with_kvcache, settings, drawn(settings, "scales: by item")) == {outcome}
    assert not [each for each in PAGED.strata(settings_of(features=["float8_cache"])) if "by item" in each.name]


@pytest.mark.kernels
def test_rudnns_function_passes_as_anyones():
    settings = settings_of(features=["float8_cache", "ragged", "lse"], head_sizes=[16], dtypes=["float16"])
    parts = ("the LSE", "overwritten", "largest values", "tiny values")
    cases = [case for part in parts for case in drawn(settings, f"e4m3 caches, {part}")]
    assert outcomes(rudnn.paged_attention, settings, cases) == {"passed"}
