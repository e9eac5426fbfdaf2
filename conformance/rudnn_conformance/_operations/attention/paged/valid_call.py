"""A call on a paged cache as a server makes it: every table entry names a page, and every slot holds a number."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as functional
from torch import Tensor

from rudnn_conformance._cases.features import page_size_feature
from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.attention import flash_attn, options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance._operations.attention.paged.caches import placed_caches, with_latent_values
from rudnn_conformance._operations.attention.strata.fitting import rounded_up
from rudnn_conformance.suite import Layout, Trial

_LARGE_POOL = {"pages": 70_000, "elements": 2**21}  # whichever is fewer


@dataclass(frozen=True)
class _PagedCall(AttentionCall):
    as_flash_attn = flash_attn.paged

    def storage_features(self) -> dict[str, object]:
        (q, k_cache, _, _, lengths), starts = self.arguments, self.options.get("cu_seqlens_q")
        return {
            page_size_feature(k_cache.shape[1]): True,
            "gqa": k_cache.shape[2] < q.shape[1],
            "ragged": starts is not None,
            "float8_cache": k_cache.itemsize == 1,
            "empty": (lengths == 0).any() or (starts is not None and (starts.diff() == 0).any()),
        }


def valid_call(trial: Trial, case: PagedCase, values: Values) -> AttentionCall:
    """Calls of one case have the same shapes, whatever the `values`."""

    def place(name: str, tensor: Tensor, layout: Layout) -> Tensor:
        return trial.place(name, tensor, layout, writable=case.law == "overwrite")

    counts = query_counts(trial, case)[values.uniform("items", (case.batch,)).argsort()]
    counts = rounded_up(counts, trial.settings.supports.length_multiple).clamp(max=case.queries)
    lengths = options.valid_key_lengths(trial, case, values, counts.clamp(min=1), case.page_size)
    shapes = options.operand_shapes(case, case.shape_of("bhq"), (case.batch, case.key_heads, case.keys))
    q, k, v = tensors.operands(replace(case, loud=False), values, shapes)
    held = with_latent_values(case, k, v)
    table, page_count = _block_table(case, values)
    caches = _caches(case, values, held, table, lengths, page_count)
    k_cache, v_cache, scales = placed_caches(trial, case, values, caches, held)
    if case.pages == "shared":  # a common prefix, of whole pages
        shared = int(lengths.min()) // case.page_size
        table[:, :shared] = table[0, :shared].clone()

    given = options.score_options(trial, case, values, usual_align="lower_right") | scales
    if case.ragged:
        q = torch.cat([q[item, :, case.queries - count :] for item, count in enumerate(counts.tolist())], 1)
        q, starts = q.transpose(0, 1), functional.pad(counts.cumsum(0), (1, 0)).int()
        given |= {"cu_seqlens_q": place("cu_seqlens_q", starts, case.small_layout), "max_seqlen_q": case.queries}
    arguments = (
        tensors.place_operand(trial, "q", q, case.q_layout, writable=case.law == "overwrite"),
        k_cache,
        v_cache,
        place("block_table", table.int(), case.small_layout),
        place("key_lengths", lengths, case.small_layout),
    )
    return _PagedCall(trial.model, arguments, given, for_model={"align": case.align}, results=options.results_of(case))


def query_counts(trial: Trial, case: PagedCase) -> Tensor:
    if not case.ragged:
        return torch.full((case.batch,), case.queries)
    if case.ragged == "equal on average":
        return options.equal_on_average(case, case.queries, "empty" in trial.settings.supports.features)
    most = min(1, case.queries) if case.ragged == "decoding" else case.queries
    counts = trial.values.integers("query counts", (case.batch,), min(1, most), most)
    if case.ragged == "some empty":
        counts[(case.seed + 1) % case.batch] = 0
    counts[case.seed % case.batch] = case.queries
    return counts


def _block_table(case: PagedCase, values: Values) -> tuple[Tensor, int]:
    """And the number of pages in the caches."""
    width = math.ceil(case.keys / case.page_size) + 5 * (case.pages == "in a wide table")
    entries, page_count = case.batch * width, case.batch * width + 2
    order = values.uniform("pages", (page_count,)).argsort()[:entries]
    if case.pages.endswith("in order"):
        order = torch.arange(entries)
    if case.pages == "in a large pool":
        page = case.page_size * case.key_heads * max(case.head_size, case.width)
        pool = max(page_count, min(_LARGE_POOL["pages"], _LARGE_POOL["elements"] // page))
        order, page_count = pool - 1 - order * (pool // page_count), pool
    table = order.reshape(case.batch, width)
    if case.pages == "almost in order" and width > 2:  # an item's first and last pages do not give it away
        table[:, width // 2] = torch.cat([table[1:, width // 2], torch.tensor([page_count - 1])])
    return table, page_count


def _caches(
    case: PagedCase, values: Values, dense: tuple[Tensor, Tensor], table: Tensor, lengths: Tensor, page_count: int
) -> list[Tensor]:
    """Each item's keys and values go to its slots. All other slots are stale."""
    slots = (table[..., None] * case.page_size + torch.arange(case.page_size)).flatten(1)[:, : case.keys]
    held = torch.arange(case.keys) < lengths[:, None]
    stale_k = values.normal("stale keys", (case.page_size, case.key_heads, case.head_size))
    stale_v = torch.zeros(case.page_size, case.key_heads, case.width, dtype=torch.float64)
    caches = []
    for stale, keyed in zip(options.with_stale_keys(case, stale_k, stale_v, torch.tensor(True)), dense, strict=True):
        cache = stale.repeat(page_count, 1, 1)
        cache[slots[held]] = keyed.transpose(1, 2)[held]
        caches.append(cache.unflatten(0, (page_count, -1)))
    return caches
