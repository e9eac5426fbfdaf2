"""What the suites of linear, conv2d and softmax share: a call of a function of tensors, with its gradients."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rudnn import runtime
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.layout import CONTIGUOUS, Layout, NoRoomError
from rudnn_conformance._judging.trial import Model, Trial
from rudnn_reference._ball import Ball
from rudnn_reference._precision import CLASSES

_END_PROGRAMS = 132  # at each end of a grid, so that a persistent kernel still runs whole
_NO_PROGRAMS = -1  # as `end_programs`, where 0 would mean all
_PROBED_ROWS = tuple(2**power for power in range(10, 16))

# Takes the inputs by name, `precision` and `grad_out`.
OperationModel = Callable[..., Mapping[str, Ball]]


@dataclass(frozen=True, kw_only=True)
class CallCase(Case):
    gradients: tuple[str, ...] = ()  # the inputs that require one
    grad_layout: Layout = CONTIGUOUS
    grad_of_sum: bool = False  # one upstream value with every stride 0, as from out.sum()
    again: bool = False  # call again, and then once more with new values in the same tensors
    tf32: bool = False  # let rudnn's own kernels use TF32


@dataclass(frozen=True)
class Call:
    """`function` takes `inputs` in their order. `mistakes` are wrong models, each under the sentence that names it."""

    function: Callable[..., Tensor]
    model: OperationModel
    inputs: Mapping[str, Tensor]
    grad_out: Tensor | None
    mistakes: Mapping[str, OperationModel] = field(default_factory=dict)

    def run(self, case: CallCase, trial: Trial) -> dict[str, Tensor]:
        wanted = {f"d{name}": self.inputs[name].requires_grad_() for name in case.gradients if name in self.inputs}
        trial.sends(bias="bias" in self.inputs, empty=any(not tensor.numel() for tensor in self.inputs.values()))
        with trial.running(tf32=case.tf32 or None):
            out = self.function(*self.inputs.values())
            # A result of the wrong shape is reported as that, not as autograd's complaint about it.
            fits = self.grad_out is not None and getattr(out, "shape", None) == self.grad_out.shape
            return {"out": out, **(trial.gradients(out, self.grad_out, wanted) if wanted and fits else {})}

    def judge(self, got: Mapping[str, Tensor], case: CallCase, trial: Trial, check: str = "bound") -> None:
        def in_class(model: OperationModel, tf32: bool = case.tf32 or trial.settings.supports.tf32) -> Model:
            return lambda name: model(
                **self.inputs, precision=replace(CLASSES[name], tf32=tf32), grad_out=self.grad_out
            )

        mistakes = {sentence: in_class(model) for sentence, model in self.mistakes.items()}
        if "weight" in self.inputs and case.dtype == "float32":
            sentence = "The error is that of TF32 products. If they are intended, declare tf32."
            mistakes[sentence] = in_class(self.model, tf32=True)
        dtypes = {f"d{name}": tensor.dtype for name, tensor in self.inputs.items()}
        trial.bounded(got, in_class(self.model), dtypes=dtypes, mistakes=mistakes, check=check)

    def check(self, case: CallCase, trial: Trial, check: str = "bound") -> dict[str, Tensor]:
        got = self.run(case, trial)
        self.judge(got, case, trial, check)
        if case.again:
            self._check_later_calls(got, case, trial)
        return got

    def check_ends(self, case: CallCase, trial: Trial) -> None:
        """For a first input with very many rows: an interpreter runs only the first and last programs."""
        if trial.settings.foreign and trial.simulates and self._loops_over_rows(case, trial):
            with runtime.watching(end_programs=_NO_PROGRAMS):
                self.run(case, trial)
            raise NoRoomError("the grid is within CUDA's limits, but its programs loop over too many rows for a CPU")
        with runtime.watching(end_programs=_END_PROGRAMS) if trial.simulates else nullcontext() as work:
            got = self.run(case, trial)
        (name, rows), *others = self.inputs.items()
        if work is not None and work.launches and len(got["out"]) == len(rows):
            ends = [0, -1]
            grad_out = None if self.grad_out is None else self.grad_out[ends]
            sample = Call(self.function, self.model, {name: rows[ends], **dict(others)}, grad_out)
            sample.judge({result: tensor[ends] for result, tensor in got.items()}, case, trial)
        else:
            self.judge(got, case, trial)

    def _loops_over_rows(self, case: CallCase, trial: Trial) -> bool:
        """Whether a grid's first and last programs read more as the rows double, as a persistent kernel's do."""
        (name, rows), *others = self.inputs.items()
        before = 0
        for count in _PROBED_ROWS:
            grad_out = None if self.grad_out is None else self.grad_out[:count]
            with runtime.watching(end_programs=1) as work:
                Call(self.function, self.model, {name: rows[:count].detach(), **dict(others)}, grad_out).run(
                    case, trial
                )
            if 0 < 1.25 * before < work.loaded_bytes:
                return True
            before = work.loaded_bytes
        return False

    def _check_later_calls(self, first: Mapping[str, Tensor], case: CallCase, trial: Trial) -> None:
        kept = {name: result.detach().clone() for name, result in first.items()}
        again = self.run(case, trial)
        # Many kernels add gradients up with atomics, in no fixed order. rudnn's do not.
        any_order = {name: again.pop(name) for name in [*again] if name != "out" and trial.settings.foreign}
        for name, result in again.items():
            trial.exact(f"{name} of the same call again", result, kept[name], check="law")
        if case.gradients and trial.settings.foreign:
            with trial.during("in the same call again"):
                self.judge(any_order, case, trial, "law")
        with torch.no_grad():
            for name, tensor in self.inputs.items():
                tensor.copy_(trial.values.normal(f"later {name}", tensor.shape))
        self.judge(self.run(case, trial), case, trial, "law")
        for name, result in first.items():
            trial.exact(f"{name} after a later call", result, kept[name], check="law")


def forward_only(model: Callable[..., Mapping[str, Ball]]) -> OperationModel:
    """A mistake that is looked for in the output alone."""
    return lambda grad_out, **arguments: model(**arguments)


def changing(model: OperationModel, name: str, change: Callable[[Tensor], Tensor], **options: Any) -> OperationModel:
    """The mistake of computing the output from another input than the one given."""
    return forward_only(lambda **arguments: model(**arguments | {name: change(arguments[name])}, **options))


def upstream(case: CallCase, trial: Trial, values: Tensor) -> Tensor | None:
    """The gradient that arrives at the output, if the case asks for any."""
    if not case.gradients:
        return None
    if case.grad_of_sum:
        return trial.place("grad_out", torch.tensor(2.0, dtype=torch.float64)).expand(values.shape)
    return trial.place("grad_out", values, case.grad_layout)
