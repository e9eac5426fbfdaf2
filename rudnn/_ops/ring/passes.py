"""One rank's two passes. Keys and values go round the ring, and all partial results stay in float32."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rudnn._ops.attention import backward, forward
from rudnn._ops.attention.call import DIFFERENTIABLE, Call
from rudnn._ops.attention.merge import merge_states
from rudnn._ops.attention.operands import score_unit
from rudnn._ops.attention.ops import attention_op
from rudnn._ops.ring.exchange import passing_on
from rudnn._ops.ring.splits import Block, visible_block
from rudnn.runtime import remembered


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
        return attention_op(*call)
    out, lse, states = forward.allocate(call)
    # The result so far lies at one end, and each new part in the middle. Merging them fills the other end.
    parts, part_states = out.new_empty((3, *out.shape), dtype=torch.float32), states.new_empty((3, *states.shape))
    end, held = 0, {"k": call.k, "v": call.v}
    for step in range(ranks):
        with passing_on(ring.group, held if step < ranks - 1 else {}) as arriving:
            if step == 0:
                lse, part_states[0] = _attend_into(parts[0], *call)
            elif block := ring.block_at(step):
                part_states[1, ..., 0], part_states[1, ..., 1] = -math.inf, 0.0  # the merge skips rows left like this
                _, new_states = _attend_into(parts[1, :, :, block.rows], *ring.call_on(block, held))
                part_states[1, :, :, block.rows] = new_states
                pair, end = slice(end // 2, end // 2 + 2), 2 - end
                both = parts[pair].flatten(0, 1), part_states[pair].flatten(0, 1)
                _merge(*both, score_unit(call), parts[end], lse, part_states[end])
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
                rows = [None if each is None else each[:, :, block.rows] for each in (grad_out, grad_lse, out, states)]
                found = _terms(names, rows, ring.call_on(block, own if step == ranks else held))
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


@remembered
def _attend_into(out: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    """Gives the LSE and the states."""
    return forward.run(Call(*fields), out)[1:]


_merge = remembered(merge_states)


def _terms(names: list[str], by_row: list[Any], block: Call) -> dict[str, Tensor]:
    """Given the output and the states over all keys, a block's gradients are its terms in the whole ones."""
    return dict(zip(names, _float32_gradients(names, by_row, *block), strict=True))


@remembered
def _float32_gradients(names: list[str], by_row: list[Any], *fields: Any) -> list[Tensor]:
    call = Call(*fields)
    gradients = {name: call.q.new_empty(getattr(call, name).shape, dtype=torch.float32) for name in names}
    backward.run(call, gradients, *by_row)
    return list(gradients.values())
