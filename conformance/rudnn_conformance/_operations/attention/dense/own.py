"""Suites for `rudnn.attention`: the options that torch's signature lacks, prepared masks, and decode shapes."""

import math

import torch
from torch import Tensor

import rudnn
from rudnn import runtime
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.call import Call
from rudnn_conformance._operations.attention import dropout, options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_with_lse
from rudnn_conformance._operations.attention.cases import OptionsCase
from rudnn_conformance._operations.attention.dense.laws import LAWS
from rudnn_conformance._operations.attention.dense.mistakes import known_mistakes
from rudnn_conformance._operations.attention.strata import hopper, own
from rudnn_conformance.suite import Trial


def _call(trial: Trial, case: OptionsCase, values: Values) -> Call:
    mask = tensors.boolean_mask(trial, case, values)
    bias = tensors.bias(trial, case, values, case.mask_axes if case.bias_axes is None else case.bias_axes)
    shapes = options.operand_shapes(case, case.shape_of("bhq"), (case.batch, case.key_heads, case.keys))
    operands = tensors.operands(case, values, shapes, bias if mask is None else mask)
    given = options.score_options(trial, case, values)
    given.update(mask=mask, bias=bias, dropout_p=case.dropout_p)
    lengths = options.key_lengths(case, values, case.keys) if case.key_lengths else None
    if case.unseen_nan:
        seen = options.in_sight(case, case.queries, case.keys, lengths)
        operands[1:] = (keyed.where(seen, math.nan) for keyed in operands[1:])
    if lengths is not None:
        past = torch.arange(case.keys)[:, None] >= lengths[:, None, None, None]
        operands[1:] = (keyed.masked_fill(past, math.nan) for keyed in operands[1:])
        given["key_lengths"] = trial.place("key_lengths", lengths, case.small_layout)
    q, k, v = (tensors.placed(trial, case, *made) for made in zip("qkv", operands, shapes, strict=True))
    grad_out = tensors.upstream(trial, case, values, (*q.shape[:-1], case.width))
    call: Call = AttentionCall(
        trial.model,
        (q, k, v),
        given,
        tensors.leaves(case, q=q, k=k, v=v, bias=bias, sinks=given.get("sinks")),
        options.upstream_with_lse(trial, case, values, grad_out),
        seed=case.seed if case.dropout_p else None,
        results=options.results_of(case),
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


OPTIONS = options.own_suite(
    "attention_options", OptionsCase, own.option_specs, hopper.option_specs, _check, rudnn.attention
)
PREPARED = options.own_suite(
    "attention_mask_tiles", OptionsCase, own.mask_tile_specs, hopper.mask_tile_specs, _check, rudnn.attention
)
DECODE = options.own_suite(
    "attention_decode", OptionsCase, own.decode_specs, hopper.decode_specs, _check, rudnn.attention
)
