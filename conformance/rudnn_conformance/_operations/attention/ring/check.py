"""One case of attention on a sequence that is split among ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn_conformance._judging.call import Mistake, Results
from rudnn_conformance._judging.comparisons import signature_mismatch
from rudnn_conformance._operations.attention import options, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_inferred, hold_with_lse
from rudnn_conformance._operations.attention.ring import faults
from rudnn_conformance._operations.attention.ring.case import RingCase
from rudnn_conformance._operations.attention.ring.group import ThreadGroup
from rudnn_conformance._operations.attention.ring.strata import FEATURES, strata
from rudnn_conformance.suite import Operation, Trial
from rudnn_reference.parts import ring_positions

_SPLITS = ("zigzag", "contiguous")


class _Ranks:
    """Each rank's tensors and results. A Call sees them stacked, with the ranks along a new first axis."""

    def __init__(self, trial: Trial, case: RingCase) -> None:
        self.trial, self.case, self.group = trial, case, ThreadGroup(case.ranks, case.subgroup)
        self.names = options.results_of(case)
        self.parts: dict[str, list[Tensor]] = {}
        self.results: list[dict[str, Tensor]] = []

    def place(self, name: str, whole: Tensor, **how: Any) -> Tensor:
        positions = ring_positions(self.case.ranks, whole.shape[2] // self.case.ranks, self.case.split)
        self.parts[name] = [
            self.trial.place(f"{name} of rank {rank}", whole[:, :, tokens], **how)
            for rank, tokens in enumerate(positions)
        ]
        return torch.stack(self.parts[name])

    def forward(self, *stacked: Tensor, **given: Any) -> Any:
        for name, tensor in zip("qkv", stacked, strict=True):
            for part in self.parts[name]:
                part.requires_grad_(tensor.requires_grad)

        def call(rank: int) -> Any:
            return self.trial.subject(*(self.parts[name][rank] for name in "qkv"), self.group, **given)

        self.results = [self._named(returned) for returned in self.group.run(call)]
        joined = tuple(torch.stack([results[name].detach() for results in self.results]) for name in self.names)
        return joined if len(joined) > 1 else joined[0]

    def backward(self, leaves: list[str], upstream: list[str]) -> Results:
        def differentiate(rank: int) -> Results:
            outputs = [self.results[rank][name] for name in upstream]
            arriving = [self.parts[f"grad_{name}"][rank] for name in upstream]
            return self.trial.gradients(outputs, arriving, {name: self.parts[name[1:]][rank] for name in leaves})

        with self.trial.running():
            found = self.group.run(differentiate)
        return {name: torch.stack([each[name] for each in found]) for name in leaves} if all(found) else {}

    def _named(self, returned: Any) -> Results:
        """Checked rank by rank, since stacking would hide a wrong type."""
        if len(self.names) > 1 and not (isinstance(returned, tuple) and len(returned) == 2):
            self.trial.require(False, "lse", "expected the tuple (out, lse)", check="signature")
        results = dict(zip(self.names, returned if len(self.names) > 1 else (returned,), strict=True))
        rows = (self.case.batch, self.case.heads, self.case.queries)
        expected = {"out": ((*rows, self.case.width), self.case.torch_dtype), "lse": (rows, torch.float32)}
        for name, result in results.items():
            shape, dtype = expected[name]
            if mismatch := signature_mismatch(name, result, torch.Size(shape), dtype):
                self.trial.fail(mismatch)
        return results


@dataclass(frozen=True, kw_only=True)
class _RingCall(AttentionCall):
    ranks: _Ranks

    def backward(self, trial: Trial, got: Results) -> Results:
        return self.ranks.backward(list(self.leaves), list(self.upstream)) if self.leaves else {}

    def storage_features(self) -> dict[str, object]:
        case = self.ranks.case
        sizes = {"gqa": case.group > 1, "cross": case.queries != case.keys}
        return sizes | {f"{case.split} split": case.causal and case.ranks > 1}


def _call(trial: Trial, case: RingCase) -> _RingCall:
    values, ranks = trial.values, _Ranks(trial, case)
    rows = (case.batch, case.heads, case.ranks * case.queries)
    whole = tensors.operands(
        case, values, options.operand_shapes(case, rows, (case.batch, case.key_heads, case.ranks * case.keys))
    )
    q, k, v = (
        ranks.place(name, one, layout=getattr(case, f"{name}_layout")) for name, one in zip("qkv", whole, strict=True)
    )
    upstream = {}
    if case.gradients and case.lse != "differentiated alone":
        grad_out = tensors.upstream_values(case, values, (*rows, case.width))
        upstream["out"] = ranks.place("grad_out", grad_out, layout=case.upstream_layout)
    if case.gradients and case.lse.startswith("differentiated"):
        upstream["lse"] = ranks.place("grad_lse", values.normal("grad_lse", rows), dtype=torch.float32)
    given = options.score_options(trial, case, values) | ({"split": case.split} if case.causal else {})
    leaves = tensors.leaves(case, q=q, k=k, v=v)
    return _RingCall(
        trial.model, (q, k, v), given, leaves, upstream, results=ranks.names, adapter=ranks.forward, ranks=ranks
    )


def _mistakes(call: _RingCall, case: RingCase) -> Iterator[Mistake]:
    if case.causal:
        other = next(split for split in _SPLITS if split != case.split)
        yield f"It takes the split for {other}, but it is {case.split}.", call.with_options(split=other)
        yield "The causal mask is ignored.", call.with_options(causal=False)
    if case.scale is not None:
        yield "The scale is ignored.", call.with_options(scale=None)


def check(case: RingCase, trial: Trial) -> None:
    case = case if case.causal else replace(case, split="contiguous")
    call = _call(trial, case)
    inferred = call.forward(trial, tracked=False) if trial.settings.foreign and call.leaves else None
    got = call.run(trial)
    hold_with_lse(trial, call, got, _mistakes(call, case))
    hold_inferred(trial, call, inferred, got)


RING = Operation(
    "ring_attention",
    RingCase,
    strata,
    check,
    subject=rudnn.ring_attention,
    model=rudnn_reference.ring_attention,
    features=(*FEATURES, *(f"{split} split" for split in _SPLITS)),
    fits_cases=True,
    faults=faults.RING,
)
