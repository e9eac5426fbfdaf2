"""What goes wrong between the ranks of a ring. Faults within one rank's attention are seeded in the dense form."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rudnn_conformance._cases.supports import DEFAULT_FEATURES, Supports
from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Fault, SeededFaults
from rudnn_conformance._operations.attention.faults.serving.correct import CORES, EAGER
from rudnn_conformance._operations.attention.ring import sound
from rudnn_conformance._operations.shared.faults import rounded, softmax_or_zeros, zeroed
from rudnn_reference.parts import ring_positions

_TITLE = "ring attention"


def _as_split(split: str) -> Any:
    return lambda _, call: ring_positions(call.ranks, call.q.shape[2], split)


def _unmirrored(positions: Tensor, call: CallState) -> Tensor:
    early, late = positions.chunk(2, 1)
    return torch.cat([early, late.flip(0)], 1)


def _one_by_one(messages: list[Any]) -> list[Any]:
    for message in messages:
        message.op(message.tensor, message.peer, message.group).wait()
    return []


def _spoiling_the_sent(transfers: list[Any], call: CallState) -> list[Any]:
    call.leaving.zero_()
    return transfers


def _into_the_first_buffer(arriving: Tensor, call: CallState) -> Tensor:
    """Two buffers take turns, and one of them is the caller's."""
    return call.k.data if call.name == "keys" and call.step == 2 and call.k.is_contiguous() else arriving


def _is_zigzag(call: CallState) -> bool:
    return call.split == "zigzag"


def _has_later_keys(call: CallState) -> bool:
    """Zigzag, these get a call of their own, with half of the queries."""
    return _is_zigzag(call) and call.step > call.rank


def _is_last(call: CallState) -> bool:
    return call.step == call.ranks - 1


_BY_KIND = {
    "ring order": (
        Fault("the last rank's keys are left out", "steps", lambda steps, _: max(steps - 1, 1)),
        Fault("no more than four steps", "steps", lambda steps, _: min(steps, 4)),
        Fault("keys are taken for the next rank's", "source", lambda _, call: call.rank + call.step),
        Fault("zigzag is taken for contiguous", "positions", _as_split("contiguous")),
        Fault("contiguous is taken for zigzag", "positions", _as_split("zigzag")),
        Fault("the late chunks are not mirrored", "positions", _unmirrored, _is_zigzag),
        Fault("only a rank's own keys are masked", "keep", lambda keep, _: keep | True, lambda call: call.step),
        Fault("every block gets the causal mask", "keep", lambda keep, _: keep.tril()),
        Fault(
            "the last key of an earlier rank is hidden",
            "keep",
            lambda keep, call: keep & (call.col < call.col[-1]),
            lambda call: call.source < call.rank,
        ),
        Fault("the rank is that in the default group", "rank", lambda *_: dist.get_rank()),
        Fault("only a rank's own scores are capped", "softcap", lambda *_: None, lambda call: call.step),
        Fault("the scale is left out for a later rank's keys", "scale", lambda *_: None, _has_later_keys),
        Fault("the cap is left out for a later rank's keys", "softcap", lambda *_: None, _has_later_keys),
    ),
    "ring exchange": (
        Fault("the default group is used", "group", lambda *_: dist.group.WORLD),
        Fault("peers are numbered within the group", "peers", lambda _, call: call.peers),
        Fault("the sums go round the other way", "offsets", lambda *_: (-1, 1), lambda call: call.name == "dk"),
        Fault("the values stay behind", "arrived values", lambda _, call: call.given),
        Fault("a receive is not waited for", "transfers", lambda transfers, _: transfers[:1]),
        Fault("the backward pass does not wait", "transfers", lambda *_: [], lambda call: call.name == "dv"),
        Fault("every rank sends before it receives", "start", lambda *_: _one_by_one),
        Fault("a buffer is reused while it is sent", "transfers", _spoiling_the_sent, lambda call: call.name == "dk"),
        Fault("the caller's keys serve as a buffer", "arriving", _into_the_first_buffer),
        Fault("tensors are sent with their strides", "leaving", lambda _, call: call.given),
    ),
    "ring merge": (
        Fault("earlier parts are not rescaled", "rescale", lambda rescale, _: rescale.clamp(min=1)),
        Fault("the maximum starts from zero", "peak", lambda peak, _: peak.clamp(min=0)),
        Fault(
            "the LSE leaves out the earlier parts",
            "lse",
            lambda lse, call: lse + (call.own / (call.own + call.earlier)).log(),
        ),
        Fault("a part without keys is NaN", "part", lambda part, call: part * (call.own / call.own)),
    ),
    "ring gradients": (
        Fault("weights are normalised within each part", "weights", lambda _, call: softmax_or_zeros(call.scores)),
        Fault("delta is that of each part", "delta", lambda _, call: (call.weights * call.pulls).sum(-1, True)),
        Fault("dK stops one rank short of home", "arrived dk", lambda _, call: call.given, _is_last),
        Fault("dV lacks the last rank's part", "part of dv", zeroed, lambda call: call.step > 1 and _is_last(call)),
        Fault("dQ comes from a rank's own keys alone", "part of dq", zeroed, lambda call: call.step),
    ),
    PRECISION_KIND: (
        Fault("the output is rounded at every step", "running output", rounded),
        Fault("the total is rounded at every step", "total", rounded),
        Fault("dQ is rounded at every step", "running dq", rounded),
        Fault("dK travels in the input type", "running dk", rounded),
        Fault("dV travels in the input type", "running dv", rounded),
    ),
}
_TITLED = {
    kind: tuple(replace(one, name=f"{_TITLE}: {one.name}") for one in faults) for kind, faults in _BY_KIND.items()
}
_CORRECT = {
    f"{_TITLE} on gathered keys, {name}": partial(sound.gathering, CORES[name]) for name in ("in float64", EAGER)
}

RING = SeededFaults(
    sound.ring,
    _TITLED,
    _CORRECT,
    eager=_CORRECT[f"{_TITLE} on gathered keys, {EAGER}"],
    supports=Supports(features=(*DEFAULT_FEATURES, "softcap", "lse")),
    title=_TITLE,
)
