"""Suites for `rudnn.attention`: the options that torch's signature lacks, prepared masks, and decode shapes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn import runtime
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.call import Call
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance._operations.attention import dropout, tensors
from rudnn_conformance._operations.attention.calls import WITH_LSE, AttentionCall, hold_with_lse
from rudnn_conformance._operations.attention.cases import OptionsCase
from rudnn_conformance._operations.attention.laws import LAWS
from rudnn_conformance._operations.attention.mistakes import known_mistakes
from rudnn_conformance._operations.attention.strata import own
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled, with_all_features
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_reference._ops.attention import seen_keys


def own_strata(
    specs: Callable[[], Iterator[StratumSpec]], case_type: type, settle: Callable[[Any], Any] = settled
) -> Callable[[RunSettings], Iterator[Stratum]]:
    return lambda settings: attention_strata(specs(), with_all_features(settings), case_type, settle)


def score_options(trial: Trial, case: OptionsCase, values: Values) -> dict[str, Any]:
    """The options that the dense, packed and paged functions share."""
    options: dict[str, Any] = {"causal": case.causal, "window": case.window, "align": case.align, "scale": case.scale}
    options |= {"softcap": case.softcap, "return_lse": bool(case.lse)}
    if case.alibi:
        slopes = 2.0 ** (-6 * values.uniform("slopes", case.shape_of(case.alibi)))
        options["alibi_slopes"] = trial.place("alibi_slopes", slopes, case.small_layout, dtype=torch.float32)
    if case.sinks:
        sinks = 2 * values.normal("sinks", (case.heads,))
        if case.sinks == "extreme":
            sinks = sinks + torch.tensor([100, -100, 0])[torch.arange(case.heads) % 3]
        options["sinks"] = trial.place(
            "sinks", sinks, case.small_layout, dtype=torch.float32 if case.seed % 2 else case.torch_dtype
        )
    return options


def key_lengths(case: OptionsCase, values: Values, most: int) -> Tensor:
    lengths = values.integers("key lengths", (case.batch,), min(1, most), most)
    if case.key_lengths == "some zero":
        lengths[-1:] = 0
    if case.key_lengths == "out of range":
        lengths = torch.tensor([most + 1, -3, 2**31 - 1])[torch.arange(case.batch) % 3]
    return lengths.to(torch.int64 if case.seed % 2 else torch.int32)


def in_sight(case: OptionsCase, queries: int, keys: int, lengths: Tensor | None = None) -> Tensor:
    """(B or 1, 1, keys, 1): the keys that some query sees, masks aside."""
    cpu = torch.device("cpu")
    return seen_keys(queries, keys, lengths, cpu, causal=case.causal, window=case.window, align=case.align)


def upstream_with_lse(trial: Trial, case: OptionsCase, values: Values, grad_out: Tensor) -> dict[str, Tensor]:
    if not case.gradients:
        return {}
    upstream = {} if case.lse == "differentiated alone" else {"out": grad_out}
    if case.lse.startswith("differentiated"):
        upstream["lse"] = trial.place("grad_lse", values.normal("grad_lse", grad_out.shape[:-1]), dtype=torch.float32)
    return upstream


def results_of(case: OptionsCase) -> tuple[str, ...]:
    return WITH_LSE if case.lse else ("out",)


def _call(trial: Trial, case: OptionsCase, values: Values) -> Call:
    mask = tensors.boolean_mask(trial, case, values)
    bias = tensors.bias(trial, case, values, case.mask_axes if case.bias_axes is None else case.bias_axes)
    keyed = (case.batch, case.key_heads, case.keys)
    shapes = [(*case.shape_of("bhq"), case.head_size), (*keyed, case.head_size), (*keyed, case.width)]
    operands = tensors.operands(case, values, shapes, bias if mask is None else mask)
    options = score_options(trial, case, values)
    options.update(mask=mask, bias=bias, dropout_p=case.dropout_p)
    lengths = key_lengths(case, values, case.keys) if case.key_lengths else None
    if case.unseen_nan:
        operands[1:] = (
            keyed.where(in_sight(case, case.queries, case.keys, lengths), math.nan) for keyed in operands[1:]
        )
    if lengths is not None:
        past = torch.arange(case.keys)[:, None] >= lengths[:, None, None, None]
        operands[1:] = (keyed.masked_fill(past, math.nan) for keyed in operands[1:])
        options["key_lengths"] = trial.place("key_lengths", lengths, case.small_layout)
    q, k, v = (tensors.placed(trial, case, *made) for made in zip("qkv", operands, shapes, strict=True))
    call: Call = AttentionCall(
        trial.model,
        (q, k, v),
        options,
        tensors.leaves(case, q=q, k=k, v=v, bias=bias, sinks=options.get("sinks")),
        upstream_with_lse(trial, case, values, tensors.upstream(trial, case, values, (*q.shape[:-1], case.width))),
        seed=case.seed if case.dropout_p else None,
        results=results_of(case),
    )
    if case.dropout_p:
        call = call.telling_model(dropout_keep=dropout.kept_pattern(trial, call))
    return _prepared(trial, call, mask) if case.prepared and mask is not None else call


def _prepared(trial: Trial, call: Call, mask: Tensor) -> Call:
    """A prepared mask is a snapshot, valid under every plan: so prepare under another, then spoil the source."""
    with trial.running(), runtime.forced_plan(rows=64, cols=32):
        prepared = rudnn.prepare_mask(mask)
    kept = mask.clone()
    if 0 not in mask.stride():
        mask.logical_not_()
    return call.with_options(mask=prepared).telling_model(mask=kept)


def _check(case: OptionsCase, trial: Trial) -> None:
    call = _call(trial, case, trial.values)
    got = call.run(trial)
    hold_with_lse(trial, call, got, known_mistakes(call))
    if case.law:
        LAWS[case.law](trial, call, got, lambda: _call(trial, case, Values(case.seed + 1)))


OPTIONS, PREPARED, DECODE = (
    Suite(name, OptionsCase, own_strata(specs, OptionsCase), _check, rudnn.attention, rudnn_reference.attention)
    for name, specs in (
        ("attention_options", own.option_specs),
        ("attention_mask_tiles", own.mask_tile_specs),
        ("attention_decode", own.decode_specs),
    )
)
