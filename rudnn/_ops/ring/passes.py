"""One rank's two passes. Keys and values go round the ring, and all partial results stay in float32."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rudnn._ops.attention import backward, forward
from rudnn._ops.attention.call import DIFFERENTIABLE, Call
from rudnn._ops.attention.merge import merge_states
from rudnn._ops.attention.operands import score_unit
from rudnn._ops.ring.exchange import passing_on
from rudnn._ops.ring.splits import Block, visible_block


class Ring(NamedTuple):
    call: Call  # of this rank's queries on its own keys
    group: dist.ProcessGroup
    split: str | None

    def block_at(self, step: int) -> Block | None:
        """After that many steps, a rank holds the keys of the rank that many places before it."""
        rank, call = self.group.rank(), self.call
        return visible_block(rank, (rank - step) % self.group.size(), call.q.shape[2], call.causal, self.split)

    def call_on(self, block: Block, held: dict[str, Tensor]) -> Call:
        k, v = held["k"][:, :, block.keys], held["v"][:, :, block.keys]
        return self.call._replace(q=self.call.q[:, :, block.rows], k=k, v=v, causal=block.causal)


def run_forward(ring: Ring) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the softmax states, over the keys of all ranks."""
    call, ranks = ring.call, ring.group.size()
    if ranks == 1 or call.q.numel() == 0:
        return forward.run(call)
    out, lse, states = forward.allocate(call)
    # The result so far lies at one end, and each new part in the middle. Merging them fills the other end.
    parts, part_states = out.new_empty((3, *out.shape), dtype=torch.float32), states.new_empty((3, *states.shape))
    end, held = 0, {"k": call.k, "v": call.v}
    for step in range(ranks):
        with passing_on(ring.group, held if step < ranks - 1 else {}) as arriving:
            if step == 0:
                _, lse, part_states[0] = forward.run(call, parts[0])
            elif block := ring.block_at(step):
                part_states[1, ..., 0], part_states[1, ..., 1] = -math.inf, 0.0  # the merge skips rows left like this
                part_states[1, :, :, block.rows] = forward.run(ring.call_on(block, held), parts[1, :, :, block.rows])[2]
                pair, end = slice(end // 2, end // 2 + 2), 2 - end
                both = parts[pair].flatten(0, 1), part_states[pair].flatten(0, 1)
                merge_states(*both, score_unit(call), parts[end], lse, part_states[end])
        held = arriving
    return out.copy_(parts[end]), lse, states.copy_(part_states[end])


def run_backward(
    ring: Ring, wanted: list[str], grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, states: Tensor
) -> dict[str, Tensor]:
    """The gradients of those of "q", "k" and "v" that are `wanted`.

    The sums for dK and dV follow their keys one step behind, and come home after the last. A rank's own block is
    computed in two halves, dQ first and dK and dV last, so that every exchange has work to hide behind.
    """
    call, ranks = ring.call, ring.group.size()
    own = held = {"k": call.k, "v": call.v}
    keyed = [name for name in wanted if name != "q"]
    grad_q = _zeros_like(call.q) if "q" in wanted else None
    sums: dict[str, Tensor] = {}
    for step in range(ranks + 1):
        block, found = ring.block_at(step), {}
        names = keyed if step == ranks else [name for name in wanted if step > 0 or name == "q"]
        with passing_on(ring.group, (held if step < ranks - 1 else {}) | sums) as arriving:
            if block and names:
                part = ring.call_on(block, own if step == ranks else held)
                found = {name: out.new_empty(getattr(part, name).shape, dtype=torch.float32) for name in names}
                upstream_lse = None if grad_lse is None else grad_lse[:, :, block.rows]
                saved = out[:, :, block.rows], states[:, :, block.rows]
                backward.run(part, found, grad_out[:, :, block.rows], upstream_lse, *saved)
                if grad_q is not None and "q" in found:
                    grad_q[:, :, block.rows] += found.pop("q")
        for name in keyed if step > 0 else ():
            sums[f"d{name}"] = arriving.pop(f"d{name}") if step > 1 else _zeros_like(own[name])
            if block:
                sums[f"d{name}"][:, :, block.keys] += found.pop(name)
        held = arriving
    totals = sums if grad_q is None else sums | {"dq": grad_q}
    gradients = backward.allocate(call, [name in wanted for name in DIFFERENTIABLE])
    return {name: gradient.copy_(totals[f"d{name}"]) for name, gradient in gradients.items()}


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.float32)
