"""Where the queries and keys of one batch item lie, in dense, packed or paged storage."""

from typing import NamedTuple

import triton
import triton.language as tl

from rudnn.components import TensorView
from rudnn.runtime import Component, Value


class Lengths(NamedTuple):
    """The kernel argument that a `Sequence` is made from."""

    key_lengths: Value
    query_starts: Value
    key_starts: Value
    queries: Value  # at most, per item; doubled plus one, like the rest
    keys: Value
    extra_keys: Value  # the most keys that a packed sequence needs beyond its number of queries
    sequences: Value


class Sequence(Component):
    batch: Value
    first_query: Value  # None unless packed
    queries: Value
    first_key: Value  # None where the keys are all the rows of their tensor
    keys: Value
    pages: Value  # None unless paged

    @staticmethod
    @triton.jit
    def new(lengths: Value, block_table: Value, batch: Value) -> Value:
        """Lengths on the device are clamped, so that no value of theirs leads outside a tensor."""
        queries, keys = lengths.queries >> 1, lengths.keys >> 1
        sequence = Sequence(batch, None, queries, None, keys, None)
        if lengths.query_starts is not None:
            first_query, queries = _span(lengths.query_starts + batch, queries)
            if lengths.key_starts is not None:
                first_key, keys = _span(lengths.key_starts + batch, keys)
                sequence = sequence.replace(first_key=first_key)
            keys = tl.minimum(keys, queries + (lengths.extra_keys >> 1))
            sequence = sequence.replace(first_query=first_query, queries=queries, keys=keys)
        if lengths.key_lengths is not None:
            sequence = sequence.replace(first_key=0, keys=_clamp(tl.load(lengths.key_lengths + batch), 0, keys))
        if block_table is not None:
            sequence = sequence.replace(pages=TensorView.new(block_table).matrix().cut_rows(batch, 1))
        return sequence

    @triton.jit
    def query_rows(self, view: Value, head: Value, group: tl.constexpr = 1) -> Value:
        """This item's part of a tensor that has a row for each query, for `group` heads from `head`."""
        matrix = view.matrix((self.batch, head))
        if self.first_query is not None:
            matrix = matrix.cut_rows(self.first_query, self.queries)
        return view.grouped(matrix, group)

    @triton.jit
    def in_split(self, split: Value, batches: Value) -> Value:
        """This item in results that hold `batches` batch items for each split. Packed queries are one such item."""
        return self.replace(batch=split * batches + (self.batch if self.first_query is None else 0))

    @triton.jit
    def key_rows(self, view: Value, head: Value, page_size: tl.constexpr = None) -> Value:
        if self.pages is not None:
            return view.paged(head, self.pages, self.keys, page_size)
        elif self.first_key is not None:
            return view.matrix((self.batch, head)).cut_rows(self.first_key, self.keys)
        else:
            return view.matrix((self.batch, head))

    @triton.jit
    def owned_key_rows(self, view: Value, head: Value) -> Value:
        """As `key_rows`, and with the rows past `key_lengths`, whose gradient must be written too."""
        if self.first_query is None:
            return view.matrix((self.batch, head))
        else:
            return self.key_rows(view, head)


@triton.jit
def find_sequence(
    starts: Value, tokens: Value, sequences: Value, slot: Value, size: tl.constexpr, group: tl.constexpr
) -> Value:
    """The packed sequence that owns a slot of the grid, and which of its tiles the slot is.

    Sequence s owns the slots from start · group // size + s on. That is enough for its tiles with at most one to
    spare, and lets the host size the grid without knowing any length.
    """
    low, high, first_slot = 0 * slot, sequences, 0 * slot
    while high - low > 1:
        middle = (low + high) // 2
        candidate = _clamp(tl.load(starts + middle), 0, tokens) * group // size + middle
        reached = candidate <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
        first_slot = tl.where(reached, candidate, first_slot)
    return low, slot - first_slot


@triton.jit
def _span(starts: Value, tokens: Value) -> Value:
    first = _clamp(tl.load(starts), 0, tokens)
    return first, _clamp(tl.load(starts + 1), first, tokens) - first


@triton.jit
def _clamp(value: Value, low: Value, high: Value) -> Value:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)
