"""The public function: its checks, on which all ranks agree first, and its place in autograd."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rudnn._ops.arguments import autocast, is_dtensor
from rudnn._ops.attention import checks
from rudnn._ops.attention.call import Call
from rudnn._ops.ring.exchange import agreeing
from rudnn._ops.ring.passes import Ring, run_backward, run_forward
from rudnn._ops.ring.splits import require_split


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup | None,
    *,
    causal: bool = False,
    split: str | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    **unknown: Any,
) -> Any:
    """This rank's rows of `attention` on a sequence of which each rank of `group` holds an equal part.

    Every rank must make the call, and its backward pass. If an argument is bad on any rank, is `unknown`, or differs
    between ranks in more than a tensor's values and strides, all of them raise.

    Args:
        q: (B, Hq, Lq, D), this rank's queries. k, v, scale, softcap and return_lse are as in `attention` too.
        group: A torch.distributed process group, or None for the default one.
        causal: Hide the keys that come after a query in the whole sequence. Lq must equal Lk.
        split: Which tokens each rank holds, as in `split_sequence`: "zigzag", which gives all ranks the same causal
            work, or "contiguous". A causal call must say, as the tensors cannot show it. For others it has no effect.
    """
    options: dict[str, Any] = {"causal": causal, "split": split, "scale": scale, "softcap": softcap}
    options["return_lse"] = return_lse
    group = _process_group(group)
    with agreeing(group) as facts:
        if unknown:
            raise TypeError(f"there is no argument {next(iter(unknown))!r}; the options are {', '.join(options)}")
        q, k, v = autocast(q), autocast(k), autocast(v)
        _require_operands(q, k, v)
        _require_options(q, k, **options)
        if q.is_cuda and group.size() > 1 and "cuda:gloo" in dist.get_backend_config(group):
            raise ValueError("gloo cannot send CUDA tensors from rank to rank: give the group the backend nccl")
        facts |= _facts("forward", q, k, v, options)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            facts[f"need for a gradient of {name}"] = tensor.requires_grad and torch.is_grad_enabled()
    out, lse = _RingAttention.apply(_plain(q), _plain(k), _plain(v), group, options, facts["number"])
    return (out, lse) if return_lse else out


def _process_group(group: Any) -> dist.ProcessGroup:
    """These errors cannot reach the other ranks."""
    if group is None and dist.group.WORLD is None:
        raise ValueError("group is None, but there is no default group: call torch.distributed.init_process_group")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, such as mesh.get_group(), or None; got {type(group).__name__}")
    return dist.group.WORLD if group is None else group  # type: ignore[return-value]


def _require_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor: pass this rank's part, {name}.to_local()")
    checks.require_dense(q, k, v)


def _require_options(q: Tensor, k: Tensor, causal: Any, split: Any, scale: Any, softcap: Any, return_lse: Any) -> None:
    checks.require_positions(causal, None, "upper_left")
    checks.require_score_options(scale, softcap, 0.0)
    if not isinstance(return_lse, bool):
        raise TypeError(f"return_lse must be True or False, got {type(return_lse).__name__}")
    if causal or split is not None:
        require_split(split)
    if causal:
        checks.require_equal("length in a causal call", q=q.shape[2], k=k.shape[2])


def _plain(tensor: Any) -> Any:
    """What a functional collective returns has no memory until an operator has waited for it."""
    return tensor if tensor is None or type(tensor) in (Tensor, torch.nn.Parameter) else tensor.clone()


def _facts(direction: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    shapes = {f"shape of {name}": tuple(tensor.shape) for name, tensor in (("q", q), ("k", k), ("v", v))}
    return {"pass": direction, "type": str(q.dtype), "kind of device": q.device.type, **shapes, **options}


def _ring(q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup, options: dict[str, Any]) -> Ring:
    call = Call(q, k, v, causal=options["causal"], scale=options["scale"], softcap=options["softcap"])
    return Ring(call, group, options["split"])


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup, options: dict[str, Any], number: int
    ) -> tuple[Tensor, Tensor]:
        out, lse, states = run_forward(_ring(q, k, v, group, options))
        ctx.save_for_backward(q, k, v, out, states)
        ctx.group, ctx.options, ctx.number = group, options, number
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        with agreeing(ctx.group) as facts:  # a rank that has left out this pass would take its messages for others
            q, k, v, out, states = ctx.saved_tensors
            wanted = [name for name, needed in zip("qkv", ctx.needs_input_grad, strict=False) if needed]
            facts |= _facts("backward", q, k, v, ctx.options) | {"gradients": wanted}
            facts["call to differentiate"] = f"call {ctx.number}"  # two layers agree in everything else
        grad_out = torch.zeros_like(out) if grad_out is None else _plain(grad_out)
        ring = _ring(q, k, v, ctx.group, ctx.options)
        gradients = _Gradients.apply(ring, wanted, grad_out, _plain(grad_lse), out, states)
        found = dict(zip(wanted, gradients, strict=True))
        return found.get("q"), found.get("k"), found.get("v"), None, None, None


class _Gradients(torch.autograd.Function):
    """A step of its own, so that differentiating it raises. `out` ties it to q, k and v."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(run_backward(*arguments).values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(
            "ring_attention does not support double backward: its gradients are not differentiable"
        )
