"""Suites for packed sequences, paged caches, and the merging of split keys."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as functional
from hypothesis import strategies as st
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn_conformance._engine import strategies
from rudnn_conformance._engine.layout import Layout
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._engine.suite import Stratum, Suite
from rudnn_conformance._engine.trial import Trial
from rudnn_conformance._engine.values import Values
from rudnn_conformance._suites.attention import dropout, options, tensors
from rudnn_conformance._suites.attention.calls import Call
from rudnn_conformance._suites.attention.cases import MergeCase, PagedCase, VarlenCase
from rudnn_conformance._suites.attention.drawing import one
from rudnn_conformance._suites.attention.kinds import own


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
            *longest,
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
    got = call.run(trial)
    if case.sequences != "disordered":  # which has no right answer, but must still stay within its tensors
        options.hold_with_lse(trial, call, got)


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
    slots = (table.clamp(0, page_count - 1)[..., None] * case.page_size + torch.arange(case.page_size)).flatten(1)
    unread = ~torch.isin(torch.arange(page_count * case.page_size), slots[read])
    table[~read[:, :: case.page_size]] = -(2**30)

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
    paging = (
        trial.place("block_table", table.to(lengths.dtype), case.small_layout),
        trial.place("key_lengths", lengths, case.small_layout),
    )
    call = Call(rudnn_reference.paged_attention, (trial.place("q", q, case.q_layout), k_cache, v_cache, *paging), given)
    options.hold_with_lse(trial, call, call.run(trial))


def _merge_strata(scope: Scope) -> Iterator[Stratum]:
    for lses in ("normal", "far apart", "some empty", "lowest"):
        cases = st.builds(
            MergeCase,
            seed=strategies.seeds,
            dtype=one(*scope.supports.dtypes),
            parts=strategies.between(1, 5) if lses == "normal" else one(2, 3, 4, 9),
            rows=one((5,), (2, 3), (2, 2, 19), (0, 2)) if lses == "normal" else one((9,), (2, 3, 7)),
            width=one(16, 1, 24, 80, 256),
            lses=st.just(lses),
            gradients=one((), ("outputs", "lses"), ("outputs", "lses"), ("outputs",), ("lses",)),
            strided=st.booleans(),
        )
        yield Stratum(f"LSEs: {lses}", cases, count=3)
    both = MergeCase(parts=3, rows=(2, 9), lses="some empty", gradients=("outputs", "lses"))
    for name, case in (("both gradients", both), ("many parts", replace(both, parts=131, rows=(3,), lses="rising"))):
        yield Stratum(name, st.builds(replace, st.just(case), seed=strategies.seeds, dtype=one(*scope.supports.dtypes)))


def _check_merge(case: MergeCase, trial: Trial) -> None:
    values, shape = trial.values, (case.parts, *case.rows)
    lses = values.normal("lses", shape) * (150 if case.lses == "far apart" else 2)
    if case.lses == "rising":  # so that the maximum grows with every part
        lses = lses.sort(0).values
    outputs = values.normal("outputs", (*shape, case.width))
    if case.lses in ("some empty", "lowest"):
        low = values.booleans("low", shape) | values.booleans("low rows", case.rows, 0.25)
        lses[low] = -math.inf if case.lses == "some empty" else torch.finfo(torch.float32).min
        outputs[lses == -math.inf] = math.nan  # an empty part need never have been written
    layout = Layout(step=2 if case.strided else 1)
    stacked = trial.place("outputs", outputs, layout), trial.place("lses", lses, layout, dtype=torch.float32)
    leaves = {
        f"d{name}": tensor for name, tensor in zip(("outputs", "lses"), stacked, strict=True) if name in case.gradients
    }
    upstream = {
        "out": trial.place("grad_out", values.normal("grad_out", outputs.shape[1:]), layout),
        "lse": trial.place("grad_lse", values.normal("grad_lse", case.rows), layout, dtype=torch.float32),
    }
    call = Call(rudnn_reference.merge_attention, stacked, {}, leaves, upstream if leaves else {})
    for leaf in leaves.values():
        leaf.requires_grad_()
    with trial.running():
        got = dict(zip(("out", "lse"), trial.subject(*(list(parts) for parts in stacked)), strict=True))
    options.hold_with_lse(trial, call, got | call.backward(trial, got))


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
MERGE = Suite("merge_attention", MergeCase, _merge_strata, _check_merge, rudnn.merge_attention)
