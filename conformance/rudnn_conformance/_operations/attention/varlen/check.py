"""One case of attention on packed sequences."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as functional
from torch import Tensor

import rudnn
from rudnn import runtime
from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.attention import dropout, options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_with_lse
from rudnn_conformance._operations.attention.cases import VarlenCase
from rudnn_conformance._operations.attention.strata.own import varlen_specs
from rudnn_conformance.suite import Trial


def _cumulative_lengths(case: VarlenCase, values: Values, name: str, most: int) -> Tensor:
    lengths = values.integers(name, (case.batch,), min(1, most), most)
    lengths[case.seed % case.batch] = most
    if case.sequences == "some empty":
        lengths[(torch.arange(case.batch) + (name == "keys")) % 3 == 1] = 0
    return functional.pad(lengths.cumsum(0), (1, 0)).int()


def check(case: VarlenCase, trial: Trial) -> None:
    values = trial.values
    cu_k = _cumulative_lengths(case, values, "keys", case.keys)
    cu_q = cu_k.clone() if case.sequences == "same" else _cumulative_lengths(case, values, "queries", case.queries)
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
    given["dropout_p"] = case.dropout_p
    starts = trial.place("cu_seqlens_q", cu_q, case.small_layout), trial.place("cu_seqlens_k", cu_k, case.small_layout)
    call = AttentionCall(
        trial.model,
        (q, k, v, *starts, *(case.max_seqlens or longest)),
        given,
        tensors.leaves(case, q=q, k=k, v=v, sinks=given.get("sinks")),
        options.upstream_with_lse(trial, case, values, grad_out),
        seed=case.seed if case.dropout_p else None,
        results=options.results_of(case),
    )
    if case.dropout_p:
        kept = dropout.kept_pattern(trial, call, key_axis=0).transpose(0, 1)
        roomy = functional.pad(kept, (0, longest[1], 0, longest[0]))
        corners = zip(cu_q[:-1].tolist(), cu_k[:-1].tolist(), strict=True)
        by_sequence = [roomy[:, row : row + longest[0], col : col + longest[1]] for row, col in corners]
        call = call.telling_model(dropout_keep=torch.stack(by_sequence))
    if case.sequences == "disordered":  # sequences overlap, so there is no right answer, but it must stay in bounds
        with runtime.watching(may_race=True):
            shape = call.run(trial)["out"].shape
        trial.require(shape == grad_out.shape, "out", f"has shape {[*shape]}", check="signature")
    else:
        hold_with_lse(trial, call, call.run(trial))


def _packed(dense: Tensor, spare_tokens: int) -> Tensor:
    """(1, H, tokens, D) as (tokens, H, D), followed by tokens of NaN that belong to no sequence."""
    return functional.pad(dense[0], (0, 0, 0, spare_tokens), value=math.nan).transpose(0, 1)


VARLEN = options.own_suite("varlen_attention", VarlenCase, varlen_specs, check, rudnn.varlen_attention)
