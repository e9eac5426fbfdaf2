"""What must hold between calls, or between results, beside each result being within its bound."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._judging.call import Call, Results
from rudnn_conformance._judging.placed import same_bits
from rudnn_conformance._operations.attention import dropout, tensors
from rudnn_conformance.suite import Trial
from rudnn_reference import Ball, Precision

Another = Callable[[], Call]  # a call of the same shapes and options on other values
Law = Callable[[Trial, Call, Results, Another], None]


# For each call: how many keys the cache is short of full, and how many of its last keys are new. None is all.
_GROWTH = (
    (80, None),
    (79, 1),  # one token after another
    (78, 1),
    (8, 70),  # a chunk, past the edge of a tile
    (7, None),  # beams change places
    (5, 6),  # a draft is taken back, and a longer one follows
    (6, None),  # a shorter request takes the cache over
    (0, 6),
)


def _repeat(trial: Trial, call: Call, got: Results, another: Another) -> None:
    before = {name: value.detach().clone() for name, value in got.items()}
    any_order = {} if trial.settings.repeats_gradients else call.leaves
    repeats = {"a second backward pass": call.backward(trial, got), "the same call again": call.run(trial)}
    for when, again in repeats.items():
        for name in sorted(again.keys() - any_order):
            trial.require(same_bits(again[name].detach(), before[name]), name, f"{when} gives other bits")
        if any_order:
            with trial.during(f"in {when}"):
                call.hold(trial, {name: again[name] for name in any_order if name in again}, check="law")


def _interleave(trial: Trial, call: Call, got: Results, another: Another) -> None:
    """Two layers of a model: both forward passes come before either backward pass."""
    second = another()
    if "scale" in trial.settings.supports.features:
        second = second.with_options(scale=0.7 / second.arguments[0].shape[-1] ** 0.5)
    pending = [(each, each.forward(trial)) for each in (call, second)]
    finished = [(each, results | each.backward(trial, results)) for each, results in pending]
    for each, results in finished:
        each.hold(trial, results, check="law")


def _overwrite(trial: Trial, call: Call, got: Results, another: Another) -> None:
    """The same tensor objects with new contents, as a cache or a static buffer has."""
    second = another()
    olds, news = ((*each.arguments, *each.options.values()) for each in (call, second))
    with torch.no_grad():
        for old, new in zip(olds, news, strict=True):
            if isinstance(old, Tensor):
                old.copy_(new)
    call.hold(trial, call.run(trial), check="law")


def _grow(trial: Trial, call: Call, got: Results, another: Another, *, in_place: bool) -> None:
    """Decoding from a cache that grows between calls. A function that keeps a copy of it must notice each change.

    The keys are the start of one buffer if `in_place`, and else a new tensor in each call, as from torch.cat.
    """
    q, k, v = call.arguments
    empty = {"k cache": k.new_full(k.shape, math.nan), "v cache": v.new_full(v.shape, math.nan)}
    caches = [tensors.place_operand(trial, name, tensor, writable=True) for name, tensor in empty.items()]
    supports, length = trial.settings.supports, 0
    unit = supports.length_multiple
    shortest = min(k.shape[-2], unit * (1 + ("cross" in supports.always)))
    for step, (short, new) in enumerate(_GROWTH):
        filled, length = length, max(shortest, (k.shape[-2] - short) // unit * unit)
        first_new = min(filled, max(0, length - (new or length)))
        for name, cache in zip("kv", caches, strict=True):
            fresh = cache[..., first_new:length, :]
            fresh.copy_(trial.values.normal(f"{name} of step {step}", fresh.shape))
        keys, values = (cache[..., :length, :] for cache in caches)
        if not in_place:
            keys, values = (part.clone(memory_format=torch.contiguous_format) for part in (keys, values))
        aimed = _aimed_queries(keys, (length - 1, first_new, (first_new + length) // 2, first_new // 2), q.shape)
        later = replace(call, arguments=(aimed, keys, values), leaves={}, upstream={})
        later.hold(trial, later.forward(trial, tracked=False), check="law")


def _aimed_queries(keys: Tensor, targets: tuple[int, ...], shape: torch.Size) -> Tensor:
    """Each query gives most of its weight to one of `targets`, so that a single stale key or value shows."""
    turns = torch.arange(shape[:-1].numel()).reshape(*shape[:-1], 1) % len(targets)
    for_each_head = keys.float().repeat_interleave(shape[1] // keys.shape[1], 1)
    aimed = for_each_head.gather(2, torch.tensor(targets)[turns].expand(shape).to(keys.device))
    strength = (math.log(keys.shape[2]) + 2) * math.sqrt(shape[-1])
    return (aimed * strength / aimed.square().sum(-1, keepdim=True).clamp(min=1)).to(keys.dtype)


def _permute(trial: Trial, call: Call, got: Results, another: Another) -> None:
    """The order of the keys does not matter, if their mask goes with them."""
    q, k, v = (tensor.detach() for tensor in call.arguments)
    order = trial.values.uniform("permutation", (k.shape[-2],)).argsort().to(k.device)
    masks = {name: value.detach()[..., order] for name, value in call.options.items() if isinstance(value, Tensor)}
    permuted = replace(call, arguments=(q, k[..., order, :], v[..., order, :]), leaves={}, seed=None)
    call.hold(trial, permuted.with_options(**masks).forward(trial), check="law")


def _sum(trial: Trial, call: Call, got: Results, another: Another) -> None:
    """Rows of P sum to 1, so Σ dV = Σ dO. Scores that are rounded early move the weights, but not this sum."""
    if "dv" not in got:
        return
    dtype, upstream = trial.case.torch_dtype, call.upstream["out"].double()
    upstream = upstream.reshape(*got["dv"].shape[:-2], -1, upstream.shape[-1])  # a group's heads share their V

    def model(precision: Any) -> dict[str, Ball]:
        allowed = Precision(precision)
        dv = allowed.intermediate(call.balls(trial, "strict")["dv"], dtype)
        rounded_weights = allowed.intermediate(Ball.exact(upstream), dtype, 3)
        total = rounded_weights.sum(-2).widened(dv.rad.sum(-2))
        return {"dv summed over keys": total}

    summed = {"dv summed over keys": got["dv"].double().sum(-2)}
    trial.bounded(summed, model, dtypes=dict.fromkeys(summed, torch.float64), check="law", source="dv")


def _independent_dropout(trial: Trial, call: Call, got: Results, another: Another) -> None:
    if call.seed is not None:
        dropout.require_independent(trial, call)
        with torch.random.fork_rng([trial.device] if trial.device.type == "cuda" else []):
            first, second = (replace(call, seed=None).forward(trial)["out"] for _ in range(2))
        differ = first.numel() < 1000 or not torch.equal(first, second)
        trial.require(differ, "dropout", "two calls drop the same weights")


LAWS: dict[str, Law] = {
    "repeat": _repeat,
    "interleave": _interleave,
    "overwrite": _overwrite,
    "grow in place": partial(_grow, in_place=True),
    "grow by copying": partial(_grow, in_place=False),
    "permute": _permute,
    "sum": _sum,
    "independent dropout": _independent_dropout,
}
