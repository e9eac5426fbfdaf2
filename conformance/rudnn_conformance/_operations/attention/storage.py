"""Suites for packed sequences and paged caches."""

import math
from contextlib import suppress
from itertools import pairwise

import torch
import torch.nn.functional as functional
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn import runtime
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance._operations.attention import dropout, options, tensors
from rudnn_conformance._operations.attention.calls import Call
from rudnn_conformance._operations.attention.cases import PagedCase, VarlenCase
from rudnn_conformance._operations.attention.kinds import own


def _cumulative_lengths(case: VarlenCase, values: Values, name: str, most: int) -> Tensor:
    lengths = values.integers(name, (case.batch,), min(1, most), most)
    lengths[case.seed % case.batch] = most
    if case.sequences == "some empty":
        lengths[(torch.arange(case.batch) + (name == "keys")) % 3 == 1] = 0
    return functional.pad(lengths.cumsum(0), (1, 0)).int()


def _check_varlen(case: VarlenCase, trial: Trial) -> None:
    values = trial.values
    cu_k = _cumulative_lengths(case, values, "keys", case.keys)
    cu_q = cu_k.clone() if case.sequences == "same" else _cumulative_lengths(case, values, "queries", case.queries)
    used_q, used_k = int(cu_q[-1]), int(cu_k[-1])
    shapes = [
        (case.heads, used_q, case.head_size),
        (case.key_heads, used_k, case.head_size),
        (case.key_heads, used_k, case.width),
    ]
    made = [
        *tensors.operands(case, values, shapes),
        tensors.upstream_values(case, values, (case.heads, used_q, case.width)),
    ]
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
    call = Call(
        rudnn_reference.varlen_attention,
        (
            q,
            k,
            v,
            trial.place("cu_seqlens_q", cu_q, case.small_layout),
            trial.place("cu_seqlens_k", cu_k, case.small_layout),
            *(case.max_seqlens or longest),
        ),
        given,
        tensors.leaves(case, q=q, k=k, v=v, sinks=given.get("sinks")),
        options.upstream_with_lse(trial, case, values, grad_out),
        seed=case.seed if case.dropout_p else None,
    )
    if case.dropout_p:
        kept = dropout.kept_pattern(trial, call, key_axis=0).transpose(0, 1)
        roomy = functional.pad(kept, (0, longest[1], 0, longest[0]))
        corners = zip(cu_q[:-1].tolist(), cu_k[:-1].tolist(), strict=True)
        by_sequence = [roomy[:, row : row + longest[0], col : col + longest[1]] for row, col in corners]
        call = call.telling_model(dropout_keep=torch.stack(by_sequence))
    if case.sequences == "disordered":  # sequences overlap, so there is no right answer, but it must stay in bounds
        with runtime.watching(may_race=True):
            call.run(trial)
    else:
        options.hold_with_lse(trial, call, call.run(trial))


def _packed(dense: Tensor, spare_tokens: int) -> Tensor:
    """(1, H, tokens, D) as (tokens, H, D), followed by tokens of NaN that belong to no sequence."""
    return functional.pad(dense[0], (0, 0, 0, spare_tokens), value=math.nan).transpose(0, 1)


def _check_paged(case: PagedCase, trial: Trial) -> None:
    values, per_item = trial.values, math.ceil(case.keys / case.page_size)
    page_count, capacity = case.batch * per_item + 2, per_item * case.page_size
    order = values.uniform("pages", (page_count,))
    order[-1] = 0  # the last page lies furthest into the cache, so it is always read
    table = order.argsort()[:-2].reshape(case.batch, per_item)
    lengths = options.key_lengths(case, values, capacity if case.key_lengths == "out of range" else case.keys)
    if case.pages == "shared":
        table[:, 0] = table[0, 0]
    if case.pages == "out of range":
        table.view(-1)[::2] = torch.tensor([page_count, -1, 2**31 - 1, -(2**31)]).repeat(table.numel())[
            : (table.numel() + 1) // 2
        ]

    # NaN fills each slot that no item reads, and the table holds nonsense past each item's last page.
    read = torch.arange(capacity) < lengths[:, None]
    seen = options.in_sight(case, case.queries, capacity, lengths)[:, 0, :, 0]
    seen_pages = seen.unflatten(1, (per_item, -1)).any(2)
    slots = (table.clamp(0, page_count - 1)[..., None] * case.page_size + torch.arange(case.page_size)).flatten(1)
    unread = ~torch.isin(torch.arange(page_count * case.page_size), slots[seen if case.unseen_nan else read])
    table[~read[:, :: case.page_size]] = -(2**30)
    if case.pages == "freed":
        table[~seen_pages] = -1 if case.seed % 4 < 2 else page_count
    if case.pages == "one missing":  # the first or the last that the first item sees
        entries = seen_pages[0].nonzero()[:, 0]
        table[0, entries[:1] if case.seed % 4 < 2 else entries[-1:]] = -1 if case.seed % 8 < 4 else page_count

    keyed = (case.key_heads, len(unread))
    shapes = [(*case.shape_of("bhq"), case.head_size), (*keyed, case.head_size), (*keyed, case.width)]
    q, *dense = tensors.operands(case, values, shapes)
    k_cache, v_cache = (
        trial.place(
            name, keyed[0].masked_fill(unread[:, None], math.nan).transpose(0, 1).unflatten(0, (page_count, -1)), layout
        )
        for name, keyed, layout in zip(("k_cache", "v_cache"), dense, (case.k_layout, case.v_layout), strict=True)
    )
    given = options.score_options(trial, case, values)
    if case.align == "lower_right":  # the default here, so leave it out
        del given["align"]
    tables = (
        trial.place("block_table", table.to(lengths.dtype), case.small_layout),
        trial.place("key_lengths", lengths, case.small_layout),
    )
    call = Call(rudnn_reference.paged_attention, (trial.place("q", q, case.q_layout), k_cache, v_cache, *tables), given)
    if trial.simulates and (seen_pages & ((table < 0) | (table >= page_count))).any():
        _require_refusal(trial, call)
        with runtime.without_host_reads():  # to reach the NaN that a GPU gives
            got = call.run(trial)
    else:
        got = call.run(trial)
    options.hold_with_lse(trial, call, got)


def _require_refusal(trial: Trial, call: Call) -> None:
    refused = True
    with trial.running(), suppress(ValueError):
        trial.subject(*call.arguments, **call.options)
        refused = False
    trial.require(refused, "block_table", "a query sees a page out of range, and the call raised no ValueError")


VARLEN = Suite(
    "varlen_attention",
    VarlenCase,
    options.own_strata(own.varlen_kinds, VarlenCase),
    _check_varlen,
    rudnn.varlen_attention,
)
PAGED = Suite(
    "paged_attention", PagedCase, options.own_strata(own.paged_kinds, PagedCase), _check_paged, rudnn.paged_attention
)
