"""Page numbers that the cache does not have. Loads clamp them, which is safe but reads another request's keys."""

import numpy as np
import torch
import triton
import triton.language as tl

from rudnn._ops.attention.call import Call
from rudnn.runtime import Value, at_every_call

_ENTRIES_PER_STEP = tl.constexpr(512)


@at_every_call
def require_pages_on_cpu(call: Call) -> None:
    """Reading a GPU's table would make the host wait, so there the kernel gives NaN instead."""
    if call.block_table is None or call.key_lengths is None:
        return
    table, (page_count, _, page_size, _) = call.block_table.numpy(), call.k.shape
    end = call.key_lengths.numpy().astype(np.int64).clip(0, call.keys)[:, None]
    first, queries = np.zeros_like(end), np.full_like(end, call.q.shape[2])
    if call.query_starts is not None:
        queries = np.diff(call.query_starts.numpy().astype(np.int64).clip(0, call.q.shape[2]))[:, None]
    if call.align == "upper_left" and call.reach is not None:
        end = np.minimum(end, queries + min(call.reach, call.keys))
    if call.align == "lower_right" and call.window_left is not None:
        first = end - queries - min(call.window_left, call.keys)
    starts = np.arange(table.shape[1]) * page_size
    seen = (queries > 0) & (starts < end) & (starts + page_size > first)
    missing = seen & ((table < 0) | (table >= page_count))
    if missing.any():
        item, entry = np.argwhere(missing)[0]
        raise ValueError(
            f"block_table[{item}, {entry}] must name one of the caches' {page_count} pages, "
            f"since a query sees its keys, got {table[item, entry]}"
        )


def with_a_page(call: Call) -> Call:
    """Empty caches get one page for the clamped loads to read, which no entry names."""
    if call.block_table is None or call.k.shape[0] > 0:
        return call
    k, v = (cache.new_zeros((1, *cache.shape[1:])) for cache in (call.k, call.v))
    return call._replace(k=k, v=v, block_table=torch.full_like(call.block_table, -1))


@triton.jit
def sees_missing_page(paged: Value, split: Value, splits: Value) -> Value:
    """Whether this split's share of the entries for a paged matrix's rows names a page out of range."""
    pages = paged.row_map
    first = 0 if paged.first_row is None else tl.maximum(paged.first_row, 0) // pages.page_size
    end = tl.cdiv(paged.rows, pages.page_size)
    missing = tl.zeros((_ENTRIES_PER_STEP,), tl.int32)
    for start in range(first + split * _ENTRIES_PER_STEP, end, splits * _ENTRIES_PER_STEP):
        entries = start + tl.arange(0, _ENTRIES_PER_STEP)
        numbers = tl.load(pages.table.base + entries.to(tl.int64) * pages.table.col_stride, entries < end, 0)
        missing |= ((numbers < 0) | (numbers >= pages.page_count)).to(tl.int32)
    return tl.max(missing) != 0
