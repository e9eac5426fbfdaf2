"""What must hold between calls, or between results, beside each result being within its bound."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._judging.call import Call, Results
from rudnn_conformance._judging.placed import same_bits
from rudnn_conformance._operations.attention import dropout
from rudnn_conformance._operations.attention.dense import growth
from rudnn_conformance.suite import Trial
from rudnn_reference import Ball, Precision

Another = Callable[[], Call]  # a call of the same shapes and options on other values
Law = Callable[[Trial, Call, Results, Another], None]


def _repeat(trial: Trial, call: Call, got: Results, another: Another) -> None:
    before = {name: value.detach().clone() for name, value in got.items()}
    any_order = {} if trial.settings.repeats_gradients else call.leaves
    for again, when in (
        (call.backward(trial, got), "a second backward pass"),
        (call.run(trial), "the same call again"),
    ):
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
    with torch.no_grad():
        pairs = zip(
            (*call.arguments, *call.options.values()), (*second.arguments, *second.options.values()), strict=True
        )
        for old, new in pairs:
            if isinstance(old, Tensor):
                old.copy_(new)
    call.hold(trial, call.run(trial), check="law")


def _permute(trial: Trial, call: Call, got: Results, another: Another) -> None:
    """The order of the keys does not matter, if their mask goes with them."""
    q, k, v = (tensor.detach() for tensor in call.arguments)
    order = trial.values.uniform("permutation", (k.shape[-2],)).argsort().to(k.device)
    masks = {name: value.detach()[..., order] for name, value in call.options.items() if isinstance(value, Tensor)}
    permuted = replace(call, arguments=(q, k[..., order, :], v[..., order, :]), leaves={}, seed=None).with_options(
        **masks
    )
    call.hold(trial, permuted.forward(trial), check="law")


def _sum(trial: Trial, call: Call, got: Results, another: Another) -> None:
    """Rows of P sum to 1, so Σ dV = Σ dO. Scores that are rounded early move the weights, but not this sum."""
    if "dv" not in got:
        return
    dtype, upstream = trial.case.torch_dtype, call.upstream["out"].double()

    def model(precision: Any) -> dict[str, Ball]:
        allowed = Precision(precision)
        dv = allowed.intermediate(call.balls(trial, "strict")["dv"], dtype)
        rounded_weights = allowed.intermediate(Ball.exact(upstream), dtype, 3)
        total = rounded_weights.sum(-2).widened(dv.rad.sum(-2))
        return {"dv summed over keys": total}

    summed = {"dv summed over keys": got["dv"].double().sum(-2)}
    trial.bounded(summed, model, dtypes=dict.fromkeys(summed, torch.float64), check="law")


def _independent_dropout(trial: Trial, call: Call, got: Results, another: Another) -> None:
    if call.seed is not None:
        dropout.require_independent(trial, call)
        with torch.random.fork_rng([trial.device] if trial.device.type == "cuda" else []):
            first, second = (replace(call, seed=None).forward(trial)["out"] for _ in range(2))
        trial.require(
            first.numel() < 1000 or not torch.equal(first, second), "dropout", "two calls drop the same weights"
        )


LAWS: dict[str, Law] = {
    "repeat": _repeat,
    "interleave": _interleave,
    "overwrite": _overwrite,
    "grow in place": partial(growth.grow, in_place=True),
    "grow by copying": partial(growth.grow, in_place=False),
    "permute": _permute,
    "sum": _sum,
    "independent dropout": _independent_dropout,
}
