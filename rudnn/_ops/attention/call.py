"""One attention call, checked and in the form that all kernels share."""

from typing import NamedTuple

import torch
from torch import Tensor

from rudnn.runtime import dense_strides


class Call(NamedTuple):
    """Tensors have four axes. Packed tokens are a batch of one, and a paged cache is (pages, Hkv, page size, D)."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None  # booleans, or with `mask_blocks` the bits of a prepared mask
    mask_blocks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    key_lengths: Tensor | None = None
    query_starts: Tensor | None = None  # packed only, like the next three
    key_starts: Tensor | None = None  # None where packed queries read a paged cache
    max_queries: int | None = None  # a hint for the planner, like the next
    max_keys: int | None = None
    block_table: Tensor | None = None
    seed: Tensor | None = None
    dropout_p: float = 0.0
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    align: str = "upper_left"
    scale: float | None = None
    softcap: float | None = None
    k_scale: Tensor | None = None  # of a float8 cache, like the next
    v_scale: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        """Whether the queries are. The keys are then packed too, or paged."""
        return self.query_starts is not None

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.query_starts is None else self.query_starts.shape[0] - 1

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def queries(self) -> int:
        """The most that one sequence can have. For packed sequences it is only a hint."""
        rows = self.q.shape[2]
        if self.max_queries is None:
            return rows
        # A hint below the mean could split the keys of a long prefill, and each split needs a copy of the output.
        least = 0 if self.block_table is None else rows // max(self.sequences, 1)
        return min(max(self.max_queries, least), rows)

    @property
    def keys(self) -> int:
        """As `queries`."""
        if self.block_table is not None:
            return self.block_table.shape[1] * self.k.shape[2]
        return self.k.shape[2] if self.max_keys is None else min(self.max_keys, self.k.shape[2])

    @property
    def reach(self) -> int | None:
        """How many keys past its own position a query sees, if there is a limit."""
        return 0 if self.causal else self.window_right

    @property
    def score_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else float(self.scale)

    @property
    def mask_varies_by_head(self) -> bool:
        return self.mask is not None and self.mask.shape[1] > 1 and self.mask.stride(1) != 0

    @property
    def values_lie_in_keys(self) -> bool:
        """Whether V is a view of K's first channels."""
        k, v = self.k, self.v
        return v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[3] <= k.shape[3]

    def allocate_like(self, tensor: Tensor, width: int) -> Tensor:
        """A result with `tensor`'s heads and rows in the same order, so that callers' reshapes stay free.

        Packed results start as zeros, for the tokens that belong to no sequence.
        """
        rows_first = self.is_packed or (tensor.shape[1] > 1 and 0 < tensor.stride(1) < tensor.stride(2))
        order = (0, 2, 1, 3) if rows_first else (0, 1, 2, 3)
        shape = (*tensor.shape[:3], width)
        result = tensor.new_empty_strided(shape, dense_strides(shape, order))
        return result.zero_() if self.is_packed else result

    def allocate_states(self, copies: int = 1) -> Tensor:
        """Room for each query's softmax state: its maximum and its total."""
        batch, heads, rows, _ = self.q.shape
        return self.q.new_empty((copies * batch, heads, rows, 2), dtype=torch.float32)


DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")  # Call's first fields

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}
CALL_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Call.__annotations__.items())
