"""What `Trial.check_call` does: work out a whole Call from its arguments and from what the model returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rudnn_conformance._judging.bounds import balls_of
from rudnn_conformance._judging.call import Call, Results
from rudnn_conformance._judging.verdict import SuiteError
from rudnn_reference import Ball, Precision

if TYPE_CHECKING:
    from rudnn_conformance._judging.trial import Trial


def check_derived(trial: Trial, arguments: tuple[Any, ...], options: dict[str, Any], grad_out: Any) -> Results:
    grad_out = grad_out if trial.settings.supports.gradients else None
    leaves = {} if grad_out is None else _leaves(trial, (arguments, options))
    model = _FrozenModel(trial.model, arguments, options, grad_out)
    # The model goes first: it names the results, and its own faults must not hide behind the subject's.
    call = Call(model, arguments, options, leaves, dtypes=model.dtypes)
    forward = balls_of(lambda precision: call.balls(trial, precision), "strict")
    if not forward:
        raise SuiteError("the model returns no result")
    names = tuple(forward)

    def paired(*arguments: Any, **options: Any) -> Any:
        returned = trial.subject(*arguments, **options)
        if not isinstance(returned, tuple | list) or not returned:
            return returned
        if len(returned) > len(names):
            raise SuiteError(f"the function returns {len(returned)} results, but the model only {', '.join(names)}")
        return tuple(returned) if len(names) > 1 else returned[0]

    upstream = {} if grad_out is None else _upstream(grad_out, forward)
    call = Call(model, arguments, options, leaves, upstream, results=names, dtypes=model.dtypes, adapter=paired)
    if upstream:
        _require_gradients(trial, call)
    got = call.run(trial)
    call.hold(trial, got)
    if upstream and not trial.inputs_changed:  # inference often takes another path
        inferred = call.forward(trial, tracked=False)
        if not all(torch.equal(result, got[name]) for name, result in inferred.items()):
            with trial.during("with no input that needs a gradient"):
                call.hold(trial, inferred)
    return got


class _FrozenModel:
    """The model on the inputs as they are now, whatever the subject or the model itself does to them later."""

    def __init__(self, model: Any, arguments: tuple[Any, ...], options: dict[str, Any], grad_out: Any) -> None:
        self._model, self._inputs = model, _mapped(_copy, (arguments, options, grad_out))
        self._once = cache(self._evaluate)
        self.dtypes: dict[str, torch.dtype] = {}  # those that the model states

    def __call__(self, /, *arguments: Any, precision: Precision, **options: Any) -> Any:
        return self._once(precision, options.keys() != self._inputs[1].keys())  # a Call adds the upstream gradients

    @torch.no_grad()
    def _evaluate(self, precision: Precision, differentiated: bool) -> Any:
        arguments, options, grad_out = _mapped(_copy, self._inputs)
        if differentiated:
            options["grad_out"] = grad_out
        returned = self._model(*arguments, **options, precision=precision)
        named = dict(returned) if isinstance(returned, Mapping) else {"out": returned}
        for name, result in named.items():
            match result:
                case (Ball() as ball, torch.dtype() as dtype):
                    named[name], self.dtypes[name] = ball, dtype
        return named


def _leaves(trial: Trial, inputs: Any) -> dict[str, Tensor]:
    leaves: dict[str, Tensor] = {}

    def note(tensor: Tensor) -> None:
        name = trial.name_of(tensor) if tensor.is_floating_point() else None
        if name is not None and leaves.setdefault(f"d{name}", tensor) is not tensor:
            raise SuiteError(f"two arguments were placed as {name!r}, so d{name} could be the gradient of either")

    _mapped(note, inputs)
    if not leaves:
        raise SuiteError("check_call got a grad_out, but no floating argument that came from trial.place")
    return leaves


def _upstream(grad_out: Any, forward: Mapping[str, Ball]) -> dict[str, Tensor]:
    """A result goes without a gradient only where the check says so, or a fault in that path would pass unseen."""
    given = grad_out if isinstance(grad_out, tuple) else (grad_out,)
    if len(given) != len(forward) or all(one is None for one in given):
        raise SuiteError(f"grad_out needs a tensor, or None, for each of {', '.join(forward)}; give several as a tuple")
    upstream = {name: one for name, one in zip(forward, given, strict=True) if one is not None}
    for name, one in upstream.items():
        shape = forward[name].shape
        if not isinstance(one, Tensor) or one.shape != shape or not one.is_floating_point():
            raise SuiteError(f"grad_out must be a floating tensor of shape {[*shape]}, like the model's {name}")
    return upstream


def _require_gradients(trial: Trial, call: Call) -> None:
    """The model must give a gradient of the right shape for each leaf, and no other."""
    balls = balls_of(lambda precision: call.balls(trial, precision), "strict", [*call.results, *call.leaves])
    for name, ball in balls.items():
        if name in call.leaves and name in call.results:
            raise SuiteError(f"the model returns {name} without a grad_out, but that is the name of a gradient")
        if name not in call.leaves and name not in call.results:
            raise SuiteError(f"given a grad_out, the model returns {name}; the gradients are {', '.join(call.leaves)}")
        if name in call.leaves and ball.shape != (expected := call.leaves[name].shape):
            raise SuiteError(f"the model's {name} has shape {[*ball.shape]}, but its input has {[*expected]}")


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """With `change` applied to each tensor, in lists, tuples and dicts too."""
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple has `_make`
    return change(value) if isinstance(value, Tensor) else value
