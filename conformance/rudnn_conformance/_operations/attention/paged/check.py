"""One case of attention on a paged cache."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
import torch.nn.functional as functional
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn import runtime
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.call import Call
from rudnn_conformance._operations.attention import options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_with_lse
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance._operations.attention.dense.laws import LAWS
from rudnn_conformance._operations.attention.dense.mistakes import option_mistakes
from rudnn_conformance._operations.attention.faults import serving
from rudnn_conformance._operations.attention.paged.caches import placed_caches, with_latent_values
from rudnn_conformance._operations.attention.paged.strata import FEATURES, foreign_strata
from rudnn_conformance._operations.attention.paged.valid_call import query_counts, valid_call
from rudnn_conformance._operations.attention.strata.own import paged_specs
from rudnn_conformance.suite import Operation, RunSettings, Stratum, Trial


def check(case: PagedCase, trial: Trial) -> None:
    if trial.settings.sends_extras:
        _check_with_own_conventions(case, trial)
        return
    call = valid_call(trial, case, trial.values)
    got = call.run(trial)
    hold_with_lse(trial, call, got, option_mistakes(call))
    if case.law:
        LAWS[case.law](trial, call, got, lambda: valid_call(trial, case, Values(case.seed + 1)))


def _check_with_own_conventions(case: PagedCase, trial: Trial) -> None:
    """rudnn's function reads nothing that no query sees, and has an answer to each kind of bad input."""
    values, per_item = trial.values, math.ceil(case.keys / case.page_size)
    page_count, capacity = case.batch * per_item + 2, per_item * case.page_size
    order = values.uniform("pages", (page_count,))
    order[-1] = 0  # the last page lies furthest into the cache, so it is always read
    table = order.argsort()[:-2].reshape(case.batch, per_item)
    lengths = options.key_lengths(case, values, capacity if case.key_lengths == "out of range" else case.keys)
    counts = query_counts(trial, case)
    if case.ragged and case.key_lengths == "ragged":  # as in a server, the cache holds each query's own key
        lengths = lengths.maximum(counts.clamp(max=case.keys)).to(lengths.dtype)
    if case.pages == "shared":
        table[:, 0] = table[0, 0]
    if case.pages == "out of range":
        strays = torch.tensor([page_count, -1, 2**31 - 1, -(2**31)])
        table.view(-1)[::2] = strays[torch.arange((table.numel() + 1) // 2) % len(strays)]

    # NaN fills each slot that no item reads, and the table holds nonsense past each item's last page.
    read = torch.arange(capacity) < lengths[:, None]
    seen = torch.zeros_like(read)
    for item, count in enumerate(counts.tolist()):
        seen[item] = options.in_sight(case, count, capacity, lengths[item]).flatten()
    seen_pages = seen.unflatten(1, (per_item, -1)).any(2)
    slots = (table.clamp(0, page_count - 1)[..., None] * case.page_size + torch.arange(case.page_size)).flatten(1)
    unread = ~torch.isin(torch.arange(page_count * case.page_size), slots[seen if case.unseen_nan else read])
    table[~read[:, :: case.page_size]] = -(2**30)
    if case.pages == "freed":
        table[~seen_pages] = -1 if case.seed % 4 < 2 else page_count
    if case.pages == "one missing":  # the first or the last that the first item sees
        entries = seen_pages[0].nonzero()[:, 0]
        table[0, entries[:1] if case.seed % 4 < 2 else entries[-1:]] = -1 if case.seed % 8 < 4 else page_count

    query_axes = (case.heads, int(counts.sum())) if case.ragged else case.shape_of("bhq")
    shapes = options.operand_shapes(case, query_axes, (case.key_heads, len(unread)))
    q, k, v = tensors.operands(case, values, shapes)
    dense = with_latent_values(case, k, v)
    by_slot = (keyed[0].masked_fill(unread[:, None], math.nan).transpose(0, 1) for keyed in dense)
    paged = [keyed.unflatten(0, (page_count, -1)) for keyed in by_slot]
    k_cache, v_cache, scales = placed_caches(trial, case, values, paged, dense)
    given = options.score_options(trial, case, values, usual_align="lower_right") | scales
    if case.ragged:
        q = functional.pad(q[0], (0, 0, 0, case.spare_tokens), value=math.nan).transpose(0, 1)
        starts = _query_starts(case, values, counts).to(lengths.dtype)
        given["cu_seqlens_q"] = trial.place("cu_seqlens_q", starts, case.small_layout)
        given["max_seqlen_q"] = case.queries if case.max_seqlen_q is None else case.max_seqlen_q
    block_table = trial.place("block_table", table.to(lengths.dtype), case.small_layout)
    key_lengths = trial.place("key_lengths", lengths, case.small_layout)
    arguments = (trial.place("q", q, case.q_layout), k_cache, v_cache, block_table, key_lengths)
    call = AttentionCall(trial.model, arguments, given, results=options.results_of(case))
    if case.ragged == "disordered":  # items overlap, so there is no right answer, but it must stay in bounds
        with runtime.watching(may_race=True):
            shape = call.run(trial)["out"].shape
        trial.require(shape == (*q.shape[:2], case.width), "out", f"has shape {[*shape]}", check="signature")
        return
    if trial.simulates and (seen_pages & ((table < 0) | (table >= page_count))).any():
        _require_refusal(trial, call)
        with runtime.without_host_reads():  # to reach the NaN that a GPU gives
            got = call.run(trial)
    else:
        got = call.run(trial)
    hold_with_lse(trial, call, got)


def _query_starts(case: PagedCase, values: Values, counts: Tensor) -> Tensor:
    starts = functional.pad(counts.cumsum(0), (1, 0))
    if case.ragged == "out of range":
        starts[0], starts[-1] = -5, 2**31 - 1
    if case.ragged == "disordered":
        return values.integers("disorder", starts.shape, -20, 2 * int(starts[-1]))
    return starts


def _require_refusal(trial: Trial, call: Call) -> None:
    refused = True
    with trial.running(), suppress(ValueError):
        trial.subject(*call.arguments, **call.options)
        refused = False
    trial.require(refused, "block_table", "a query sees a page out of range, and the call raised no ValueError")


def _strata(settings: RunSettings) -> Iterator[Stratum]:
    return options.own_strata(PagedCase, paged_specs, settings) if settings.sends_extras else foreign_strata(settings)


PAGED = Operation(
    "paged_attention",
    PagedCase,
    _strata,
    check,
    subject=rudnn.paged_attention,
    model=rudnn_reference.paged_attention,
    features=FEATURES,
    differentiable=False,
    fits_cases=True,
    signatures=("flash_attn",),
    faults=serving.PAGED,
    more_faults=(serving.LATENT,),
)
