"""One case of attention on a paged cache."""

import math
from contextlib import suppress

import torch

import rudnn
from rudnn import runtime
from rudnn_conformance._judging.call import Call
from rudnn_conformance._operations.attention import options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_with_lse
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance._operations.attention.strata.own import paged_specs
from rudnn_conformance.suite import Trial


def check(case: PagedCase, trial: Trial) -> None:
    values, per_item = trial.values, math.ceil(case.keys / case.page_size)
    page_count, capacity = case.batch * per_item + 2, per_item * case.page_size
    order = values.uniform("pages", (page_count,))
    order[-1] = 0  # the last page lies furthest into the cache, so it is always read
    table = order.argsort()[:-2].reshape(case.batch, per_item)
    lengths = options.key_lengths(case, values, capacity if case.key_lengths == "out of range" else case.keys)
    if case.pages == "shared":
        table[:, 0] = table[0, 0]
    if case.pages == "out of range":
        strays = torch.tensor([page_count, -1, 2**31 - 1, -(2**31)])
        table.view(-1)[::2] = strays[torch.arange((table.numel() + 1) // 2) % len(strays)]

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

    shapes = options.operand_shapes(case, case.shape_of("bhq"), (case.key_heads, len(unread)))
    q, *dense = tensors.operands(case, values, shapes)
    by_slot = (keyed[0].masked_fill(unread[:, None], math.nan).transpose(0, 1) for keyed in dense)
    k, v = (keyed.unflatten(0, (page_count, -1)) for keyed in by_slot)
    caches = trial.place("k_cache", k, case.k_layout), trial.place("v_cache", v, case.v_layout)
    given = options.score_options(trial, case, values)
    if case.align == "lower_right":  # the default here, so leave it out
        del given["align"]
    block_table = trial.place("block_table", table.to(lengths.dtype), case.small_layout)
    key_lengths = trial.place("key_lengths", lengths, case.small_layout)
    arguments = (trial.place("q", q, case.q_layout), *caches, block_table, key_lengths)
    call = AttentionCall(trial.model, arguments, given, results=options.results_of(case))
    if trial.simulates and (seen_pages & ((table < 0) | (table >= page_count))).any():
        _require_refusal(trial, call)
        with runtime.without_host_reads():  # to reach the NaN that a GPU gives
            got = call.run(trial)
    else:
        got = call.run(trial)
    hold_with_lse(trial, call, got)


def _require_refusal(trial: Trial, call: Call) -> None:
    refused = True
    with trial.running(), suppress(ValueError):
        trial.subject(*call.arguments, **call.options)
        refused = False
    trial.require(refused, "block_table", "a query sees a page out of range, and the call raised no ValueError")


PAGED = options.own_suite("paged_attention", PagedCase, paged_specs, check, rudnn.paged_attention)
