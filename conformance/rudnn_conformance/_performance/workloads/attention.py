"""Attention with as many queries as keys: dense, under a mask tensor, with a bias, and with each further option."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import rudnn
import rudnn_reference
from rudnn_conformance._performance.workloads.base import FLEX, Contender, Fill, ForwardCall, Inputs, Workload
from rudnn_conformance._performance.workloads.peers import flex, sdpa_arguments, sdpa_backends
from rudnn_conformance._performance.workloads.samples import Index, ends, spread, take
from rudnn_reference import Ball

Pattern = Literal["full", "causal", "padded", "packed", "window"]
Option = Literal["", "mask", "prepared", "bias", "softcap", "alibi", "sinks", "dropout"]

_DOCUMENT_SHARES = (5, 17, 9, 3, 23, 11, 7, 13)
_SOFTCAP = 30.0
_DROPOUT = 0.1


def document_edges(tokens: int) -> list[int]:
    """Where eight documents of unequal length begin and end."""
    return [tokens * share // sum(_DOCUMENT_SHARES) for share in accumulate(_DOCUMENT_SHARES, initial=0)]


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    suite = "attention"

    batch: int
    heads: int
    length: int
    head_size: int
    pattern: Pattern = "full"  # all but "full" are causal; "padded" and "packed" need a mask tensor
    option: Option = ""  # with "mask" and "prepared" the pattern arrives as a boolean tensor
    window: int = 512  # keys seen, the query's own among them

    def traits(self) -> list[str]:
        return [*["host"] * (self.clock == "host"), self.option or "dense", self.pattern, f"d{self.head_size}"]

    def gradient_names(self) -> tuple[str, ...]:
        return ("q", "k", "v", *["bias"] * (self.option == "bias")) if self.backward else ()

    @property
    def flops(self) -> float | None:
        if self.clock == "host":
            return None
        seen = (torch.arange(self.length) + 1 - self._first_keys()).clamp(min=0)
        cells = self.batch * self.length**2 if self.pattern == "full" else int(seen.sum())
        return 4 * self.heads * cells * self.head_size * (2.5 if self.backward else 1)

    @property
    def fills_warp_groups(self) -> bool:
        return self.head_size <= 256 or not self.backward

    @property
    def is_repeatable(self) -> bool:
        return self.option != "dropout"

    def visible(self, device: torch.device | str = "cpu") -> Tensor:
        """The causal patterns as a (batch, 1, length, length) mask, which is how Hugging Face passes them."""
        keys = torch.arange(self.length, device=device)
        return (keys <= keys[:, None]) & (keys >= self._first_keys().to(device)[:, None, :, None])

    def _first_keys(self) -> Tensor:
        """For each item and query, the first key that it sees."""
        first = torch.zeros(self.batch, self.length, dtype=torch.int32)
        if self.pattern == "padded":
            first += self.length * torch.arange(1, self.batch + 1)[:, None] // (2 * self.batch + 3)
        elif self.pattern == "window":
            first += (torch.arange(self.length) - self.window + 1).clamp(min=0)
        elif self.pattern == "packed":
            for start, stop in pairwise(document_edges(self.length)):
                first[:, start:stop] = start
        return first

    def inputs(self, fill: Fill) -> Inputs:
        inputs: Inputs = {name: fill(self.batch, self.heads, self.length, self.head_size) for name in "qkv"}
        device = inputs["q"].device
        if self.option in ("mask", "prepared"):
            return inputs | {"mask": self.visible(device)}
        inputs["causal"] = self.pattern != "full"
        if self.pattern == "window":
            inputs["window"] = (self.window - 1, 0)
        match self.option:
            case "bias":
                inputs["bias"] = fill(1, self.heads, self.length, self.length)
            case "softcap":
                inputs["softcap"] = _SOFTCAP
            case "alibi":
                inputs["alibi_slopes"] = 2 ** (-8 / self.heads * torch.arange(1, self.heads + 1, device=device))
            case "sinks":
                inputs["sinks"] = fill(self.heads)
            case "dropout":
                inputs["dropout_p"] = _DROPOUT
        return inputs

    def subject(self, inputs: Inputs) -> ForwardCall:
        if self.option == "prepared":
            inputs = inputs | {"mask": rudnn.prepare_mask(inputs["mask"])}
        return partial(rudnn.attention, **inputs)

    def peers(self) -> dict[str, Contender]:
        if self.clock == "host":
            return {"sdpa": lambda inputs: partial(scaled_dot_product_attention, **sdpa_arguments(inputs))}
        peers: dict[str, Contender] = {}
        if self.option not in ("softcap", "alibi", "sinks") and (self.option or self.pattern != "window"):
            peers |= sdpa_backends()
        if self.option not in ("sinks", "dropout"):
            peers[FLEX] = self._flex
        return peers

    def _flex(self, inputs: Inputs) -> ForwardCall:
        first = self._first_keys().to(inputs["q"].device)
        bias: Any = inputs["bias"][0] if "bias" in inputs else None
        slopes: Any = inputs.get("alibi_slopes")
        window = self.window
        masks: dict[str, Any] = {
            "causal": lambda item, head, row, key: key <= row,
            "window": lambda item, head, row, key: (key <= row) & (row - key < window),
        }
        masks["padded"] = masks["packed"] = lambda item, head, row, key: (key <= row) & (key >= first[item, row])
        scores: dict[str, Any] = {
            "bias": lambda score, item, head, row, key: score + bias[head, row, key],
            "alibi": lambda score, item, head, row, key: score - slopes[head] * (row - key).abs(),
            "softcap": lambda score, item, head, row, key: _SOFTCAP * torch.tanh(score / _SOFTCAP),
        }
        return flex(inputs["q"], inputs["k"], inputs["v"], masks.get(self.pattern), scores.get(self.option))

    def sample(self) -> dict[str, Index]:
        items, heads, rows = ends(self.batch), ends(self.heads), spread(self.length)
        by_query, by_key = (items, heads, rows), (items, heads)
        return {"out": by_query, "dq": by_query, "dk": by_key, "dv": by_key, "dbias": (None, heads, rows)}

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        items, heads = pairs = ends(self.batch), ends(self.heads)
        rows = spread(self.length)
        axes: dict[str, Index] = {"mask": (items,), "bias": (None, heads), "alibi_slopes": (heads,), "sinks": (heads,)}
        sampled: Inputs = {
            name: take(value, axes.get(name, pairs)) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        return rudnn_reference.attention(
            **sampled,
            rows=torch.tensor(rows),
            grad_out=None if grad_out is None else take(grad_out, pairs),
            dropout_keep=None if self.is_repeatable else _dropout_pattern(inputs, pairs),
        )


def _dropout_pattern(inputs: Inputs, index: Index) -> Tensor:
    """What dropout keeps from torch's present seed on: with q = 0, columns of the identity as V show it."""
    q, k, v = (inputs[name].detach() for name in "qkv")
    blocks = []
    for columns in torch.eye(k.shape[2], dtype=v.dtype, device=v.device).split(v.shape[3], 1):
        values = torch.zeros_like(v)
        values[..., : columns.shape[1]] = columns
        torch.manual_seed(torch.initial_seed())
        shown = rudnn.attention(torch.zeros_like(q), k, values, causal=inputs["causal"], dropout_p=inputs["dropout_p"])
        blocks.append(take(shown, index)[..., : columns.shape[1]] != 0)
    return torch.cat(blocks, -1)
