"""One call of the subject: run it, forward and backward, and hold its results to the model of the same call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from rudnn_conformance._devices.conditions import seeded
from rudnn_conformance._judging.comparisons import signature_mismatch
from rudnn_reference import Ball, Precision

if TYPE_CHECKING:
    from rudnn_conformance._judging.trial import Trial

Results = dict[str, Tensor]
Mistake = tuple[str, "Call"]  # a sentence, and the call that a subject with that mistake in effect computes


@dataclass(frozen=True)
class Call:
    """The subject and the model both get `arguments` and `options`."""

    model: Callable[..., Mapping[str, Ball]]
    arguments: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    leaves: dict[str, Tensor] = field(default_factory=dict)  # the inputs that need a gradient, by that gradient's name
    upstream: dict[str, Tensor] = field(default_factory=dict)  # the gradient that arrives at each result
    for_model: dict[str, Any] = field(default_factory=dict)  # options that the model alone gets
    seed: int | None = None  # for torch's generator
    results: tuple[str, ...] = ("out",)  # what the subject returns: one tensor, or several in a tuple
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # of the results that lack the case's type
    adapter: Callable[..., Any] | None = None  # called in the subject's place, where that takes another form
    tf32: bool = False  # allow it even if the subject does not declare it
    retain_graph: bool = False  # for a second backward pass

    def with_options(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    def telling_model(self, **options: Any) -> Self:
        return replace(self, for_model=self.for_model | options)

    def balls(self, trial: Trial, precision: Any) -> Mapping[str, Ball]:
        """The model's results in the class of that name. The first result's upstream gradient is its `grad_out`."""
        upstream = {f"grad_{'out' if name == self.results[0] else name}": one for name, one in self.upstream.items()}
        allowed = Precision(precision, tf32=self.tf32 or trial.settings.supports.tf32)
        return self.model(*self.arguments, **self.options | upstream | self.for_model, precision=allowed)

    def forward(self, trial: Trial, *, tracked: bool = True) -> Results:
        """Unless `tracked`, no input needs a gradient, as in inference."""
        for leaf in self.leaves.values():
            leaf.requires_grad_(tracked)
        with seeded(self.seed, trial.device), trial.running(tf32=self.tf32), torch.set_grad_enabled(tracked):
            returned = (self.adapter or trial.subject)(*self.arguments, **self.options)
        if len(self.results) == 1:
            returned = (returned,)
        elif not isinstance(returned, tuple) or len(returned) != len(self.results):
            trial.require(False, self.results[-1], f"expected the tuple ({', '.join(self.results)})", check="signature")
        got = dict(zip(self.results, returned, strict=True))
        for name, result in got.items():
            if mismatch := signature_mismatch(name, result):
                trial.fail(mismatch)
        return got

    def backward(self, trial: Trial, got: Results) -> Results:
        if not self.leaves or not self.upstream:
            return {}
        for name, gradient in self.upstream.items():  # or autograd would complain of it in words of its own
            if mismatch := signature_mismatch(name, got[name], gradient.shape):
                trial.fail(mismatch)
        outputs, upstream = [got[name] for name in self.upstream], list(self.upstream.values())
        with trial.running(tf32=self.tf32):
            return trial.gradients(outputs, upstream, self.leaves, retain_graph=self.retain_graph)

    def run(self, trial: Trial) -> Results:
        got = self.forward(trial)
        return got | self.backward(trial, got)

    def hold(self, trial: Trial, got: Results, mistakes: Iterable[Mistake] = (), **options: Any) -> None:
        """`options` are the `check` and `positions` of `Trial.bounded`.

        `mistakes` is read only after a failure, so a generator spares a passing case their tensors.
        """
        dtypes = {**{name: leaf.dtype for name, leaf in self.leaves.items()}, **self.dtypes}
        models = ((sentence, partial(call.balls, trial)) for sentence, call in mistakes)
        trial.bounded(got, partial(self.balls, trial), dtypes=dtypes, mistakes=models, **options)
