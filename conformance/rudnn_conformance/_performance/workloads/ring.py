"""One rank's share of causal ring attention, on one device. No network is involved, so none is measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import rudnn
import rudnn_reference
from rudnn_conformance._operations.attention.ring.group import LocalGroup
from rudnn_conformance._performance.workloads.base import Contender, Fill, ForwardCall, Inputs, Workload
from rudnn_conformance._performance.workloads.samples import Index, ends, spread, take
from rudnn_reference import Ball
from rudnn_reference.parts import ring_positions


@cache
class _Mirror(LocalGroup):
    """The middle rank of a group in which it receives what it sends, as if all ranks held the same keys."""

    def __init__(self, ranks: int) -> None:
        super().__init__(range(ranks))
        self._sent: dict[int, Tensor] = {}

    def rank(self) -> int:
        return self.size() // 2

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> None:  # type: ignore[override]
        self._sent[tag] = tensors[0]

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> None:  # type: ignore[override]
        tensors[0].copy_(self._sent.pop(tag))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:  # type: ignore[override]
        for output in outputs[0]:
            output.copy_(inputs[0])


@dataclass(frozen=True, kw_only=True)
class Ring(Workload):
    suite = "ring_attention"
    differentiated = ("q", "k", "v")

    length: int  # of the whole sequence
    ranks: int
    heads: int
    head_size: int

    def traits(self) -> list[str]:
        return [f"ranks{self.ranks}", f"d{self.head_size}"]

    @property
    def flops(self) -> float:
        cells = int((self._positions[self.ranks // 2] + 1).sum())
        return 4 * self.heads * cells * self.head_size * (2.5 if self.backward else 1)

    @property
    def _positions(self) -> Tensor:
        return ring_positions(self.ranks, self.length // self.ranks, "zigzag")

    def inputs(self, fill: Fill) -> Inputs:
        return {name: fill(1, self.heads, self.length // self.ranks, self.head_size) for name in "qkv"}

    def subject(self, inputs: Inputs) -> ForwardCall:
        group = _Mirror(self.ranks)
        group.register()
        return partial(rudnn.ring_attention, **inputs, group=group, causal=True, split="zigzag")

    def peers(self) -> dict[str, Contender]:
        return {"gathered": lambda inputs: partial(self._on_gathered_keys, **inputs)}

    def _on_gathered_keys(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """torch's attention on the keys of the whole sequence, for each of the rank's two chunks."""
        k, v = (rudnn.join_sequence([keyed] * self.ranks, split="zigzag") for keyed in (k, v))
        size, rank = q.shape[2] // 2, self.ranks // 2
        outputs = [
            scaled_dot_product_attention(chunk, k[:, :, :end], v[:, :, :end], causal_lower_right(size, end))
            for chunk, end in zip(q.chunk(2, 2), (size * (rank + 1), self.length - size * rank), strict=True)
        ]
        return torch.cat(outputs, 2)

    def sample(self) -> dict[str, Index]:
        by_key = (None, ends(self.heads))
        by_query = (*by_key, spread(self.length // self.ranks))
        return {"out": by_query, "dq": by_query, "dk": by_key, "dv": by_key}

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        """A key's gradient is the sum over the places where its copies lie."""
        sample, positions = self.sample(), self._positions.to(inputs["q"].device)
        k, v = (take(inputs[name], sample["dk"]).repeat(1, 1, self.ranks, 1) for name in "kv")
        mask = positions.flatten() <= take(positions[self.ranks // 2], sample["out"][2:])[:, None]
        grad_out = None if grad_out is None else take(grad_out, sample["out"])
        balls = rudnn_reference.attention(take(inputs["q"], sample["out"]), k, v, mask=mask, grad_out=grad_out)
        for name in balls.keys() & {"dk", "dv"}:
            balls[name] = balls[name].map(lambda part: part.unflatten(2, (self.ranks, -1))).sum(2).stored(self.dtype)
        return balls
