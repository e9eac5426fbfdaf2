"""One workload's tensors, on which any contender can be run and held to the model."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.trial import Trial, TrialOverError
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance._performance.workloads.base import Contender, Results, Workload
from rudnn_conformance._performance.workloads.samples import take, zero_outside
from rudnn_conformance.history import Accuracy, Failure
from rudnn_reference import Ball


class WorkloadTensors:
    def __init__(self, workload: Workload, device: str, *, blank: bool = False) -> None:
        """The data is standard normal, and the same in every run. `blank` leaves it untouched, for compiling."""
        self.workload, self.device = workload, device
        self._generator = None if blank else torch.Generator(device).manual_seed(0)
        empty = partial(torch.empty, dtype=workload.dtype, device=device)
        self.inputs = workload.inputs(lambda *shape: self.filled(empty(shape)))
        self._leaves = {f"d{name}": self.inputs[name].requires_grad_() for name in workload.gradient_names()}
        self._grad_out: Tensor | None = None

    def filled(self, tensor: Tensor) -> Tensor:
        return tensor if self._generator is None else tensor.normal_(generator=self._generator)

    def prepare(self, contender: Contender) -> Callable[..., Results]:
        """The call to time. A backward workload's forward pass runs here, and its call may be given a `grad_out`."""
        call = contender(self.inputs)
        if not self.workload.backward:
            return lambda: {"out": call()}
        torch.manual_seed(0)
        out = call()
        if self._grad_out is None:
            self._grad_out = self.filled(torch.empty_like(out))

        def gradients(grad_out: Tensor | None = self._grad_out) -> Results:
            found = torch.autograd.grad(out, list(self._leaves.values()), grad_out, retain_graph=True)
            return dict(zip(self._leaves, found, strict=True))

        return gradients

    def judge(self, results: Results) -> tuple[Accuracy, Failure | None]:
        """The accuracy of the worst result, and the first failure. Gradients must come from `sampled_grad_out`."""
        verdicts = [self._verdict(name, result) for name, result in results.items()]
        shares = [math.inf if verdict.worst_ratio is None else verdict.worst_ratio for verdict in verdicts]
        errors = [verdict.rms_error for verdict in verdicts]
        accuracy = Accuracy(max(shares), None if None in errors else max(filter(None, errors), default=0.0))
        mismatches = (verdict.mismatch for verdict in verdicts if verdict.mismatch)
        failures = (Failure(each.check, each.message, worst=each.worst, heat_map=each.heat_map) for each in mismatches)
        return accuracy, next(failures, None)

    def _verdict(self, name: str, result: Tensor) -> Verdict:
        """What `rudnn check` makes of the sample. The rest of the result need only be finite."""
        trial = Trial(Case(dtype=self.workload.type_name), RunSettings(precision="strict"), None, classify=False)
        with suppress(TrialOverError):
            with trial.during("among the sampled elements"):
                trial.bounded({name: take(result, self.workload.sample()[name])}, lambda _: self._expected)
            is_finite = bool(result.isfinite().all())
            trial.require(is_finite, name, "some elements are not finite, or were never written", check="bound")
        return trial.verdict

    @cached_property
    def sampled_grad_out(self) -> Tensor | None:
        """Zero outside the sample, so that whole gradients follow from the sampled rows alone."""
        return None if self._grad_out is None else zero_outside(self._grad_out, self.workload.sample()["out"])

    @cached_property
    def _expected(self) -> dict[str, Ball]:
        with torch.no_grad():
            return self.workload.model(self.inputs, self.sampled_grad_out)
