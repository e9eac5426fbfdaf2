"""One workload's tensors, on which any contender can be run and held to the model."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from rudnn_conformance._devices.poison import poisoned_allocations
from rudnn_conformance._judging.comparisons import bound_mismatch, error_ratios, relative_rms_error
from rudnn_conformance._performance import timing
from rudnn_conformance._performance.timing import Results, Samples, Timed
from rudnn_conformance._performance.workloads.base import Contender, Workload, take, zero_outside
from rudnn_conformance.history import Accuracy, Failure
from rudnn_reference._ball import Ball


@dataclass(frozen=True)
class Entry:
    """A contender that is ready to be timed."""

    call: Timed
    peak_bytes: int
    accuracy: Accuracy | None = None
    failure: Failure | None = None  # how its result leaves the model's strict bound


class Arena:
    def __init__(self, workload: Workload, device: str, *, blank: bool = False) -> None:
        """The data is standard normal, and the same in every run. `blank` leaves it untouched, for compiling."""
        self.workload, self.device = workload, device
        generator = torch.Generator(device).manual_seed(0)
        self._filled: Callable[[Tensor], Tensor] = (
            (lambda tensor: tensor) if blank else lambda tensor: tensor.normal_(generator=generator)
        )
        self.inputs = workload.inputs(
            lambda *shape: self._filled(torch.empty(shape, dtype=workload.dtype, device=device))
        )
        self._leaves = {f"d{name}": self.inputs[name].requires_grad_() for name in workload.gradient_names()}
        self._grad_out: Tensor | None = None

    def prepare(self, contender: Contender) -> Callable[..., Results]:
        """The call to time. A backward workload's forward pass runs here, and its call may be given a `grad_out`."""
        call = contender(self.inputs)
        if not self.workload.backward:
            return lambda: {"out": call()}
        torch.manual_seed(0)
        out = call()
        if self._grad_out is None:
            self._grad_out = self._filled(torch.empty_like(out))

        def gradients(grad_out: Tensor | None = self._grad_out) -> Results:
            found = torch.autograd.grad(out, list(self._leaves.values()), grad_out, retain_graph=True)
            return dict(zip(self._leaves, found, strict=True))

        return gradients

    def enter(self, contender: Contender, *, is_subject: bool) -> Entry:
        """Run a contender and judge its result, which under a CUDA graph is that of a replay."""
        with poisoned_allocations() if is_subject else contextlib.nullcontext():
            call = self.prepare(contender)
            torch.manual_seed(0)
            results = call(self._sampled_grad_out) if self.workload.backward else call()
        peak_bytes = timing.peak_bytes(call, self.device)
        timed = self._as_timed(call)
        if timed is not call:
            results = timed()
        if is_subject or self.workload.is_repeatable:
            return Entry(timed, peak_bytes, *self._judge(results))
        return Entry(timed, peak_bytes)

    def enter_copy(self) -> Entry:
        """A device copy that reads and writes as many bytes in all as the workload must move."""
        source = self._filled(torch.empty((self.workload.bytes_moved or 0) // 8, device=self.device))
        copy = partial(torch.empty_like(source).copy_, source)
        return Entry(self._as_timed(lambda: {"out": copy()}), 0)

    def time(self, calls: dict[str, Timed], effort: int, seed: int) -> Samples:
        if self.device == "cpu":
            return timing.interpreter_seconds(calls, effort, seed)
        return (timing.host_seconds if self.workload.clock == "host" else timing.device_seconds)(calls, effort, seed)

    def _as_timed(self, call: Timed) -> Timed:
        return timing.captured(call) if self.workload.clock == "graph" and self.device == "cuda" else call

    @cached_property
    def _sampled_grad_out(self) -> Tensor | None:
        """Zero outside the sample, so that whole gradients follow from the sampled rows alone."""
        return None if self._grad_out is None else zero_outside(self._grad_out, self.workload.sample()["out"])

    @cached_property
    def _expected(self) -> dict[str, Ball]:
        with torch.no_grad():
            return self.workload.model(self.inputs, self._sampled_grad_out)

    def _judge(self, results: Results) -> tuple[Accuracy, Failure | None]:
        shares, errors, failures = [], [], []
        sample = self.workload.sample()
        for name, result in results.items():
            got, ball = take(result, sample[name]), self._expected[name]
            ratios = error_ratios(got, ball)
            shares.append(float(ratios.max()))
            errors.append(relative_rms_error(got, ball))
            if wrong := bound_mismatch(name, got, ball, ratios, "bound"):
                message = f"among the sampled elements, {wrong.message}"
                failures.append(Failure("bound", message, worst=wrong.worst, heat_map=wrong.heat_map))
            elif not result.isfinite().all():
                failures.append(Failure("bound", f"{name} has elements that are not finite, or were never written"))
        rms = None if None in errors else max(filter(None, errors), default=0.0)
        return Accuracy(max(shares), rms), next(iter(failures), None)
