"""Ring attention in plain torch: a sound ring with a site wherever one can go wrong, and one that gathers its keys."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rudnn_conformance._judging.faults import CallState
from rudnn_conformance._operations.attention.faults.serving.correct import Core
from rudnn_reference.parts import ring_positions

_DEFAULTS = dict.fromkeys(("causal", "split", "scale", "softcap", "return_lse"))


def ring(start: CallState, q: Tensor, k: Tensor, v: Tensor, group: Any, **options: Any) -> Any:
    call = start.copy(q=q, k=k, v=v, dtype=q.dtype, **_DEFAULTS | options)
    call.group = call.at("group", group)
    call.rank, call.ranks = dist.get_rank(call.group), dist.get_world_size(call.group)
    call.positions = call.at("positions", ring_positions(call.ranks, q.shape[2], call.split)).to(q.device)
    out, lse = _Ring.apply(call, q, k, v)
    return (out, lse) if call.return_lse else out


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CallState, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        peak = q.new_full((*q.shape[:3], 1), -math.inf, dtype=torch.float32)
        total, out = torch.zeros_like(peak), torch.zeros_like(peak)
        keys, values = k, v
        for step in range(call.at("steps", call.ranks)):
            call.step = step
            if step:
                keys, values = _passed_on(call, keys, "keys"), _passed_on(call, values, "values")
            scores = _scores(call, q.float(), keys.float())
            highest = call.at("peak", peak.maximum(scores.amax(-1, keepdim=True)))
            powers, call.earlier = (scores - highest).exp(), total * call.at("rescale", (peak - highest).exp())
            call.own = powers.sum(-1, keepdim=True)
            part = call.at("part", powers @ _for_each_head(values.float(), q) / call.own.clamp(min=1e-37))
            peak, total = highest, call.at("total", call.earlier + call.own)
            out = call.at("running output", (out * call.earlier + part * call.own) / total)
        out, lse = out.to(call.dtype), call.at("lse", peak + total.log())[..., 0]
        ctx.save_for_backward(q, k, v, out, peak, total)
        ctx.call = call
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call.copy()
        q, keys, values, out, peak, total = ctx.saved_tensors
        grad_out = grad_out.float()
        sums = [torch.zeros(tensor.shape, dtype=torch.float32, device=q.device) for tensor in (q, keys, values)]
        for step in range(call.ranks):
            call.step = step
            if step:
                keys, values = _passed_on(call, keys, "keys"), _passed_on(call, values, "values")
            with torch.enable_grad():
                leaves = [tensor.detach().float().requires_grad_() for tensor in (q, keys, values)]
                call.scores = _scores(call, *leaves[:2])
                spread = _for_each_head(leaves[2], q)
            call.weights = call.at("weights", (call.scores - peak).exp() / total)
            call.pulls = grad_out @ spread.mT
            delta = call.at("delta", (grad_out * out).sum(-1, keepdim=True))
            arriving = call.weights * (call.pulls - delta), call.weights.mT @ grad_out
            found = torch.autograd.grad((call.scores, spread), leaves, arriving)
            for index, name in enumerate(("dq", "dk", "dv")):
                sums[index] = call.at(f"running {name}", sums[index] + call.at(f"part of {name}", found[index]))
                if name != "dq" and call.ranks > 1:
                    sums[index] = _passed_on(call, sums[index], name)
        return None, *(gradient.to(call.dtype) for gradient in sums)


def _scores(call: CallState, q: Tensor, k: Tensor) -> Tensor:
    scale = call.at("scale", call.scale)
    scores = q @ _for_each_head(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap := call.at("softcap", call.softcap):
        scores = (scores / softcap).tanh() * softcap
    if not call.causal:
        return scores
    call.source = call.at("source", call.rank - call.step) % call.ranks
    call.row, call.col = call.positions[call.at("rank", call.rank) % call.ranks, :, None], call.positions[call.source]
    return scores.masked_fill(~call.at("keep", call.col <= call.row), -math.inf)


def _for_each_head(keyed: Tensor, q: Tensor) -> Tensor:
    return keyed.repeat_interleave(q.shape[1] // keyed.shape[1], 1)


def _passed_on(call: CallState, tensor: Tensor, name: str) -> Tensor:
    """What the previous rank passes on in its place."""
    call.given, call.name = tensor, name
    call.peers = [(call.rank + offset) % call.ranks for offset in call.at("offsets", (1, -1))]
    following, previous = call.at("peers", [dist.get_global_rank(call.group, peer) for peer in call.peers])
    call.leaving = call.at("leaving", tensor.contiguous())
    call.arriving = call.at("arriving", torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    messages = [
        dist.P2POp(dist.isend, call.leaving, following, call.group),
        dist.P2POp(dist.irecv, call.arriving, previous, call.group),
    ]
    for transfer in call.at("transfers", call.at("start", dist.batch_isend_irecv)(messages)):
        transfer.wait()
    return call.at(f"arrived {name}", call.arriving)


def gathering(core: Core, q: Tensor, k: Tensor, v: Tensor, group: Any, **options: Any) -> Any:
    """No ring at all: every rank gets all keys, and their gradients are summed in float32."""
    positions = ring_positions(dist.get_world_size(group), q.shape[2], options.pop("split", None)).to(q.device)
    if options.pop("causal", False):
        options["attn_mask"] = positions.flatten() <= positions[dist.get_rank(group), :, None]
    return_lse = options.pop("return_lse", False)
    keys, values = (_Gathered.apply(keyed.float(), group) for keyed in (k, v))
    out, lse = core(q, keys, values, torch.full((len(q),), keys.shape[2], device=q.device), **options)
    return (out, lse) if return_lse else out


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        parts = list(part.new_empty((dist.get_world_size(group), *part.shape)))
        dist.all_gather(parts, part.contiguous(), group)
        ctx.group = group
        return torch.cat(parts, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        shares = [share.contiguous() for share in gradient.chunk(dist.get_world_size(ctx.group), 2)]
        dist.reduce_scatter(total := torch.empty_like(shares[0]), shares, group=ctx.group)
        return total, None
