"""Attention as a server runs it: decoding from dense or paged caches, packed sequences, and merging partial results."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn_conformance._operations.attention.paged.caches import FLOAT8
from rudnn_conformance._performance.workloads.attention import document_edges
from rudnn_conformance._performance.workloads.base import FLEX, Contender, Fill, ForwardCall, Inputs, Workload
from rudnn_conformance._performance.workloads.peers import flex, sdpa_backends
from rudnn_conformance._performance.workloads.samples import Index, ends, spread, take
from rudnn_reference import Ball


@dataclass(frozen=True, kw_only=True)
class Decode(Workload):
    suite = "attention_decode"

    batch: int
    length: int
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    page_size: int = 0  # 0 for a dense cache
    float8: str = ""  # a paged cache's format
    latent: int = 0  # if the values are the paged keys' first channels, how many

    def traits(self) -> list[str]:
        storage = f"paged{self.page_size}" if self.page_size else "dense"
        kinds = (storage, self.float8, self.latent and f"latent-heads{self.heads}", f"batch{self.batch}")
        return [kind for kind in kinds if kind]

    @property
    def bytes_moved(self) -> int:
        """K and V, once."""
        channels = self.batch * self.key_heads * self.length * self.head_size * (1 if self.latent else 2)
        return channels * (1 if self.float8 else self.dtype.itemsize)

    def inputs(self, fill: Fill) -> Inputs:
        q = fill(self.batch, self.heads, 1, self.head_size)
        if not self.page_size:
            return {"q": q} | {name: fill(self.batch, self.key_heads, self.length, self.head_size) for name in "kv"}
        pages = self.batch * self.length // self.page_size
        scattered = torch.randperm(pages, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
        shape, stored = (pages, self.page_size, self.key_heads, self.head_size), FLOAT8.get(self.float8, self.dtype)
        k_cache = fill(*shape).to(stored)
        scales = torch.linspace(0.7, 1.3, self.key_heads, device=q.device)
        return ({"k_scale": scales, "v_scale": 1 / scales} if self.float8 else {}) | {
            "q": q,
            "k_cache": k_cache,
            "v_cache": k_cache[..., : self.latent] if self.latent else fill(*shape).to(stored),
            "block_table": scattered.view(self.batch, -1).to(q.device),
            "key_lengths": torch.full((self.batch,), self.length, dtype=torch.int32, device=q.device),
        }

    def subject(self, inputs: Inputs) -> ForwardCall:
        return partial(rudnn.paged_attention if self.page_size else rudnn.attention, **inputs)

    def peers(self) -> dict[str, Contender]:
        if self.page_size:
            return {}  # torch's kernels read no pages: the copy is the only yardstick
        return sdpa_backends(enable_gqa=True) | {FLEX: lambda inputs: flex(**inputs)}

    def sample(self) -> dict[str, Index]:
        return {"out": (ends(self.batch), ends(self.heads))}

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        items, key_heads = ends(self.batch), ends(self.key_heads)
        q = take(inputs["q"], self.sample()["out"])
        if not self.page_size:
            return rudnn_reference.attention(q, *(take(inputs[name], (items, key_heads)) for name in "kv"))
        k_cache, v_cache = (take(inputs[name], (None, None, key_heads)) for name in ("k_cache", "v_cache"))
        table, lengths = (take(inputs[name], (items,)) for name in ("block_table", "key_lengths"))
        scales: Inputs = {name: take(inputs[name], (key_heads,)) for name in ("k_scale", "v_scale") if name in inputs}
        return rudnn_reference.paged_attention(q, k_cache, v_cache, table, lengths, **scales)


@dataclass(frozen=True, kw_only=True)
class Ragged(Workload):
    """A server's step over a paged cache: the first item prefills a chunk of its prompt, and all others decode."""

    suite = "paged_attention"

    batch: int
    length: int  # each item's keys
    chunk: int
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    page_size: int = 16

    def traits(self) -> list[str]:
        return ["ragged", f"chunk{self.chunk}", f"batch{self.batch}"]

    @property
    def _tokens(self) -> int:
        return self.chunk + self.batch - 1

    @property
    def _decode(self) -> Decode:
        sizes = ("batch", "length", "heads", "key_heads", "head_size", "page_size", "dtype")
        return Decode(**{name: getattr(self, name) for name in sizes})

    @property
    def bytes_moved(self) -> int:
        return self._decode.bytes_moved

    def inputs(self, fill: Fill) -> Inputs:
        q = fill(self._tokens, self.heads, self.head_size)
        starts = torch.tensor([0, *range(self.chunk, self._tokens + 1)], dtype=torch.int32, device=q.device)
        return self._decode.inputs(fill) | {"q": q, "cu_seqlens_q": starts, "max_seqlen_q": self.chunk, "causal": True}

    def subject(self, inputs: Inputs) -> ForwardCall:
        return partial(rudnn.paged_attention, **inputs)

    def sample(self) -> dict[str, Index]:
        return {"out": ([*range(self.chunk), self._tokens - 1], ends(self.heads))}

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        q, starts = take(inputs["q"], self.sample()["out"]), torch.tensor([0, self.chunk, self.chunk + 1])
        k, v = (take(inputs[name], (None, None, ends(self.key_heads))) for name in ("k_cache", "v_cache"))
        table, lengths = (take(inputs[name], (ends(self.batch),)) for name in ("block_table", "key_lengths"))
        return rudnn_reference.paged_attention(q, k, v, table, lengths, cu_seqlens_q=starts, causal=True)


@dataclass(frozen=True, kw_only=True)
class Varlen(Workload):
    """The packed mask's eight causal documents, given by their cumulative lengths."""

    suite = "varlen_attention"
    differentiated = ("q", "k", "v")

    length: int  # tokens in all
    heads: int
    head_size: int

    def traits(self) -> list[str]:
        return ["causal", f"d{self.head_size}"]

    @property
    def _lengths(self) -> list[int]:
        return [stop - start for start, stop in pairwise(document_edges(self.length))]

    @property
    def flops(self) -> float:
        cells = sum(length * (length + 1) // 2 for length in self._lengths)
        return 4 * self.heads * cells * self.head_size * (2.5 if self.backward else 1)

    def inputs(self, fill: Fill) -> Inputs:
        inputs: Inputs = {name: fill(self.length, self.heads, self.head_size) for name in "qkv"}
        inputs["edges"] = torch.tensor(document_edges(self.length), dtype=torch.int32, device=inputs["q"].device)
        return inputs

    def _arguments(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int]:
        longest = max(self._lengths)
        return inputs["q"], inputs["k"], inputs["v"], inputs["edges"], inputs["edges"], longest, longest

    def subject(self, inputs: Inputs) -> ForwardCall:
        return partial(rudnn.varlen_attention, *self._arguments(inputs), causal=True)

    def peers(self) -> dict[str, Contender]:
        def varlen_attn(inputs: Inputs) -> ForwardCall:
            from torch.nn.attention import varlen

            return partial(varlen.varlen_attn, *self._arguments(inputs), window_size=(-1, 0))  # type: ignore[return-value]

        return {"varlen_attn": varlen_attn}

    def sample(self) -> dict[str, Index]:
        last_document = (range(*document_edges(self.length)[-2:]), ends(self.heads))
        return dict.fromkeys(("out", "dq", "dk", "dv"), last_document)

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        index, length = self.sample()["out"], self._lengths[-1]
        q, k, v = (take(inputs[name], index) for name in "qkv")
        edges = torch.tensor([0, length])
        grad_out = None if grad_out is None else take(grad_out, index)
        return rudnn_reference.varlen_attention(q, k, v, edges, edges, length, length, causal=True, grad_out=grad_out)


@dataclass(frozen=True, kw_only=True)
class Merge(Workload):
    suite = "merge_attention"

    length: int
    heads: int
    head_size: int
    parts: int = 4

    def traits(self) -> list[str]:
        return [f"parts{self.parts}", f"d{self.head_size}"]

    @property
    def bytes_moved(self) -> int:
        return (self.parts + 1) * self.heads * self.length * (self.head_size * self.dtype.itemsize + 4)

    def inputs(self, fill: Fill) -> Inputs:
        shape = (self.parts, 1, self.heads, self.length)
        return {"outputs": fill(*shape, self.head_size), "lses": fill(*shape).float()}

    def subject(self, inputs: Inputs) -> ForwardCall:
        return lambda: rudnn.merge_attention(**inputs)[0]

    def sample(self) -> dict[str, Index]:
        return {"out": (None, ends(self.heads), spread(self.length))}

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        index = (None, *self.sample()["out"])
        return rudnn_reference.merge_attention(take(inputs["outputs"], index), take(inputs["lses"], index))
