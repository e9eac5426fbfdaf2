"""One case of attention on packed sequences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as functional
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn import runtime
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.call import Call
from rudnn_conformance._operations.attention import dropout, flash_attn, options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_inferred, hold_with_lse
from rudnn_conformance._operations.attention.cases import VarlenCase
from rudnn_conformance._operations.attention.dense.laws import LAWS
from rudnn_conformance._operations.attention.dense.mistakes import option_mistakes
from rudnn_conformance._operations.attention.faults import serving
from rudnn_conformance._operations.attention.strata.fitting import rounded_up
from rudnn_conformance._operations.attention.strata.own import varlen_specs
from rudnn_conformance._operations.attention.varlen.strata import FEATURES, foreign_strata
from rudnn_conformance.suite import Operation, RunSettings, Stratum, Trial


@dataclass(frozen=True)
class _VarlenCall(AttentionCall):
    as_flash_attn = flash_attn.packed

    def storage_features(self) -> dict[str, object]:
        q, k, _, cu_q, cu_k, *_ = self.arguments
        empty = (cu_q.diff() == 0).any() or (cu_k.diff() == 0).any()
        return {"gqa": k.shape[1] < q.shape[1], "cross": not torch.equal(cu_q, cu_k), "empty": empty}


def _lengths(case: VarlenCase, values: Values, name: str, most: int, supports: Supports) -> Tensor:
    if case.lengths == "equal on average":
        return options.equal_on_average(case, most, "empty" in supports.features)
    if case.lengths == "far apart":  # the first sequence has the most queries, and the last one the most keys
        return torch.where(torch.arange(case.batch) == (case.batch - 1) * (name == "keys"), most, min(1, most))
    lengths = values.integers(name, (case.batch,), min(1, most), most)
    if case.lengths == "equal":
        lengths[:] = most
    if case.lengths == "at edges":
        lengths = ((lengths + 15) // 16 * 16 + (torch.arange(case.batch) + 1) % 3 - 1).clamp(max=most)
    if case.lengths == "mostly one" and (name == "queries" or case.sequences == "same"):
        lengths[torch.arange(case.batch) % 4 != 3] = min(1, most)
    if case.lengths == "some zero":  # the first, the last, and two in a row
        lengths[[0, case.batch // 2, (case.batch - 1) // 2, -1]] = 0
    lengths[case.seed % case.batch] = most
    if case.sequences == "some empty":
        lengths[(torch.arange(case.batch) + (name == "keys")) % 3 == 1] = 0
    return lengths


def _cumulative_lengths(case: VarlenCase, values: Values, supports: Supports) -> list[Tensor]:
    """Of the queries and of the keys."""
    queries, keys = (_lengths(case, values, name, getattr(case, name), supports) for name in ("queries", "keys"))
    unit = supports.length_multiple
    queries = {"same": keys, "reversed": keys.flip(0)}.get(case.sequences, queries)
    keys = keys.maximum(queries) if case.sequences == "longer keys" else keys
    return [functional.pad(rounded_up(lengths, unit).cumsum(0), (1, 0)).int() for lengths in (queries, keys)]


def _call(trial: Trial, case: VarlenCase, values: Values) -> Call:
    cu_q, cu_k = _cumulative_lengths(case, values, trial.settings.supports)
    used_q, used_k = int(cu_q[-1]), int(cu_k[-1])
    shapes = options.operand_shapes(case, (case.heads, used_q), (case.key_heads, used_k))
    made = tensors.operands(case, values, shapes)
    made.append(tensors.upstream_values(case, values, (case.heads, used_q, case.width)))
    if case.unseen_nan:
        for queries, (first, end) in zip(cu_q.diff().tolist(), pairwise(cu_k.tolist()), strict=True):
            for keyed in made[1:3]:
                keyed[:, :, first:end].masked_fill_(~options.in_sight(case, queries, end - first), math.nan)
    q, k, v, grad_out = (
        trial.place(name, _packed(tensor, case.spare_tokens), getattr(case, f"{name}_layout"))
        for name, tensor in zip(("q", "k", "v", "upstream"), made, strict=True)
    )
    longest = [int(edges.diff().max()) + case.spare_tokens for edges in (cu_q, cu_k)]
    for edges in (cu_q, cu_k):
        if case.sequences == "out of range":
            edges[0], edges[-1] = -5, 2**31 - 1
        if case.sequences == "disordered":
            edges.copy_(values.integers("disorder", edges.shape, -20, 2 * int(edges[-1])).flip(0))
    given = options.score_options(trial, case, values)
    given |= {"dropout_p": case.dropout_p} if case.dropout_p else {}
    starts = trial.place("cu_seqlens_q", cu_q, case.small_layout), trial.place("cu_seqlens_k", cu_k, case.small_layout)
    call = _VarlenCall(
        trial.model,
        (q, k, v, *starts, *(case.max_seqlens or longest)),
        given,
        tensors.leaves(case, q=q, k=k, v=v, sinks=given.get("sinks")),
        options.upstream_with_lse(trial, case, values, grad_out),
        {"align": case.align},
        seed=case.seed if case.dropout_p else None,
        results=options.results_of(case),
    )
    if case.dropout_p:
        kept = dropout.kept_pattern(trial, call, key_axis=0).transpose(0, 1)
        roomy = functional.pad(kept, (0, longest[1], 0, longest[0]))
        corners = zip(cu_q[:-1].tolist(), cu_k[:-1].tolist(), strict=True)
        by_sequence = [roomy[:, row : row + longest[0], col : col + longest[1]] for row, col in corners]
        call = call.telling_model(dropout_keep=torch.stack(by_sequence))
    return call


def check(case: VarlenCase, trial: Trial) -> None:
    call = _call(trial, case, trial.values)
    if case.sequences == "disordered":  # sequences overlap, so there is no right answer, but it must stay in bounds
        with runtime.watching(may_race=True):
            shape = call.run(trial)["out"].shape
        expected = (*call.arguments[0].shape[:-1], case.width)
        trial.require(shape == expected, "out", f"has shape {[*shape]}", check="signature")
        return
    inferred = call.forward(trial, tracked=False) if trial.settings.foreign and call.leaves else None
    got = call.run(trial)
    hold_with_lse(trial, call, got, option_mistakes(call, may_realign=not trial.settings.supports.signature))
    hold_inferred(trial, call, inferred, got)
    if case.law:
        LAWS[case.law](trial, call, got, lambda: _call(trial, case, Values(case.seed + 1)))


def _packed(dense: Tensor, spare_tokens: int) -> Tensor:
    """(1, H, tokens, D) as (tokens, H, D), followed by tokens of NaN that belong to no sequence."""
    return functional.pad(dense[0], (0, 0, 0, spare_tokens), value=math.nan).transpose(0, 1)


def _strata(settings: RunSettings) -> Iterator[Stratum]:
    return options.own_strata(VarlenCase, varlen_specs, settings) if settings.sends_extras else foreign_strata(settings)


VARLEN = Operation(
    "varlen_attention",
    VarlenCase,
    _strata,
    check,
    subject=rudnn.varlen_attention,
    model=rudnn_reference.varlen_attention,
    features=FEATURES,
    fits_cases=True,
    signatures=("flash_attn",),
    faults=serving.VARLEN,
)
