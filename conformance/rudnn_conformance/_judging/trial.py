"""One case on one subject. A suite's `check` function makes its tensors, calls and comparisons through a Trial."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from rudnn import runtime
from rudnn.runtime import Attempt, Selection, selecting
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.features import layout_features
from rudnn_conformance._cases.layout import CONTIGUOUS, Layout, Placed
from rudnn_conformance._cases.settings import PRECISIONS, RunSettings
from rudnn_conformance._cases.values import Values
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance._devices.conditions import float32_reductions, pinned_tf32, tensor_defaults
from rudnn_conformance._devices.emulator import Emulation, NotEmulatedError
from rudnn_conformance._devices.poison import poisoned_allocations
from rudnn_conformance._judging import comparisons, exceptions
from rudnn_conformance._judging.frames import Frame, telling_frame
from rudnn_conformance._judging.statistics import statistical_mismatch
from rudnn_conformance._judging.verdict import NOT_EMULATED, Mismatch, Verdict
from rudnn_reference._ball import Ball

Model = Callable[[str], Mapping[str, Ball]]  # from "strict" or "relaxed" to the ball of each result
Observer = Callable[[str, torch.Tensor, torch.Tensor], None]  # (name, got, the model's value), before any verdict

_DECLARE_NO_GRADIENTS = "If it has no backward pass, declare that: Supports(gradients=False), or --no-gradients."


class TrialOverError(Exception):
    """The verdict is in, so the rest of the case is left out."""


@dataclasses.dataclass
class Trial:
    """The first comparison that fails ends the trial."""

    case: Case
    settings: RunSettings
    subject: Any
    classify: bool = True  # also try the class that is not required, to name the tightest one met
    explain: bool = True  # look for a known mistake behind a failure
    observer: Observer | None = None
    watch: Callable[[], AbstractContextManager[None]] = nullcontext  # around each call of the subject
    on_attempt: Callable[[Attempt], None] | None = None  # before each autotuned launch, which may end the process
    compile_only: bool = False  # launches compile and do not run, so there is nothing to compare

    def __post_init__(self) -> None:
        self.device = torch.device("cuda" if self.settings.device == "cuda" else "cpu")
        self.values = Values(self.case.seed)
        self.verdict = Verdict()
        self.emulated_launches = 0
        self.features = {self.case.dtype}  # that the subject was sent
        self.attempts: list[Attempt] = []
        self.backward_verdict: Verdict | None = None  # on a backward pass that is missing or declined
        self._selection = Selection(self.case.autotune, self._note_attempt)
        self._subjects_defaults = torch.empty(0)
        self._placed: list[tuple[str, Placed, bool]] = []
        self._plans: list[runtime.PlanChoice] = []

    @property
    def simulates(self) -> bool:
        """Whether the subject's Triton kernels, if it has any, run on the CPU: interpreted or emulated."""
        return self.device.type == "cpu" and not self.compile_only

    def place(
        self,
        name: str,
        values: torch.Tensor,
        layout: Layout = CONTIGUOUS,
        *,
        dtype: torch.dtype | None = None,
        writable: bool = False,
    ) -> torch.Tensor:
        """`values` on the device, in that layout, amid NaN. float64 values are rounded to the case's type.

        It must come back unchanged, unless `writable`; its surroundings must in any case.
        Give the model this tensor and not `values`: rounding and a stride of 0 change them.
        """
        dtype = dtype or (self.case.torch_dtype if values.dtype == torch.float64 else values.dtype)
        placed = Placed(values.to(dtype), layout, self.device)
        self._placed.append((name, placed, writable))
        self.features.update(layout_features(layout, values.ndim))
        return placed.tensor

    def sends(self, **features: object) -> None:
        """Note which features of `Supports` this case has: those whose value is true."""
        self.features.update(name for name, holds in features.items() if holds)

    @contextmanager
    def running(self, *, tf32: bool | None = None) -> Iterator[None]:
        """Call the subject, forward and backward, in here: an exception raised inside is the subject's.

        The case's plan or autotune configuration is forced, and fresh tensors hold NaN. Triton kernels on CPU tensors
        are interpreted or emulated with bounds checks. torch's TF32 flags are pinned to `tf32`, or else to what the
        subject declares.
        """
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(tensor_defaults(self._subjects_defaults.device, self._subjects_defaults.dtype))
            stack.enter_context(pinned_tf32(self.settings.supports.tf32 if tf32 is None else tf32))
            stack.enter_context(float32_reductions())
            self._plans = stack.enter_context(runtime.recorded_plans())
            if self.case.plan:
                stack.enter_context(runtime.forced_plan(**dict(self.case.plan)))
            if not self.compile_only:
                stack.enter_context(poisoned_allocations())
                stack.enter_context(selecting(self._selection))
            emulation = (
                Emulation() if self.compile_only else stack.enter_context(kernels_on(self.settings, self.case.seed))
            )
            try:
                with self.watch():
                    yield
                    if self.device.type == "cuda":
                        torch.cuda.synchronize()
            except TrialOverError:
                raise
            except (Exception, SystemExit) as error:
                if self.compile_only:
                    raise
                self._account_for(emulation)
                self._end_on_exception(error)
            self._account_for(emulation)
        self._check_memory()

    def gradients(
        self, results: Any, upstream: Any, inputs: Mapping[str, torch.Tensor], *, retain_graph: bool = False
    ) -> dict[str, torch.Tensor]:
        """The gradient of each of `inputs` under the same name, zeros where it is unused. Call it while `running`.

        If the backward pass is missing or declined there are none, and the trial goes on to judge the forward results.
        """
        self.sends(gradients=True)
        outputs = [results] if isinstance(results, torch.Tensor) else results
        if not any(output.requires_grad for output in outputs):
            self.backward_verdict = _without_backward("the result does not require a gradient")
            return {}
        try:
            found = torch.autograd.grad(results, list(inputs.values()), upstream, retain_graph, materialize_grads=True)
        except RuntimeError as error:
            if declined := self._refusal(error):
                self.backward_verdict = self.backward_verdict or declined
            elif exceptions.lacks_backward(error) and not self.compile_only:
                self.backward_verdict = _without_backward(f"it has no backward pass: {error}")
            else:
                raise
            return {}
        return dict(zip(inputs, found, strict=True))

    @contextmanager
    def during(self, occasion: str) -> Iterator[None]:
        """Open the message of a failure in this block with `occasion`."""
        try:
            yield
        except TrialOverError:
            if mismatch := self.verdict.mismatch:
                self.verdict.mismatch = dataclasses.replace(mismatch, message=f"{occasion}, {mismatch.message}")
            raise

    def require(self, holds: bool, name: str, message: str, *, check: str = "law") -> None:
        if not holds and not self.compile_only:
            self.fail(Mismatch(check, name, f"{name}: {message}"))

    def exact(self, name: str, got: Any, expected: torch.Tensor, *, check: str = "exact") -> None:
        """The same shape and values, whatever the types."""
        if self.compile_only:
            return
        if mismatch := comparisons.signature_mismatch(name, got, expected, None):
            self.fail(mismatch)
        if self.observer:
            self.observer(name, got.detach(), expected.detach())
        if mismatch := comparisons.exact_mismatch(name, got.detach(), expected.detach(), check):
            self.fail(mismatch)

    @torch.no_grad()
    def bounded(
        self,
        got: Mapping[str, Any],
        model: Model,
        *,
        dtypes: Mapping[str, torch.dtype] | None = None,
        mistakes: Mapping[str, Model] | None = None,
        check: str = "bound",
    ) -> None:
        """Hold each result in `got` to the model's ball of that name, and in a statistical case to its σ as well.

        Results have the case's type unless `dtypes` names another. `mistakes` maps a sentence, such as "The mask
        is inverted.", to a model with that mistake; a failure's report quotes those that the result fits.
        """
        if self.compile_only:
            return
        demotes_only = self.case.strict_only() and self.settings.precision == "relaxed"
        required = "strict" if self.case.strict_only() else self.settings.precision
        # What meets strict meets relaxed too, so trying strict first spares such a subject the second model.
        hopeful = required == "relaxed" and self.classify
        balls = model("strict" if hopeful else required)
        for name, result in got.items():
            dtype = (dtypes or {}).get(name, self.case.torch_dtype)
            if mismatch := comparisons.signature_mismatch(name, result, balls[name].mid, dtype):
                self.fail(mismatch)
            if self.observer:
                self.observer(name, result.detach(), balls[name].mid)
        figures_so_far = dataclasses.replace(self.verdict)
        mismatch = self._first_mismatch(got, balls, check, measure=not demotes_only)
        if mismatch and hopeful:
            self.verdict = figures_so_far
            self.verdict.classes.discard("strict")
            mismatch = self._first_mismatch(got, model(required), check, measure=True)
        if mismatch and demotes_only:
            self.verdict.classes.discard("strict")
        elif mismatch:
            only_relaxed = required == "strict" and self.classify and self._meets_relaxed(got, model)
            hints = self._matching(got, mismatch, mistakes or {}) if self.explain and not only_relaxed else ()
            self.fail(dataclasses.replace(mismatch, hints=hints), still_meets=("relaxed",) if only_relaxed else ())

    def fail(self, mismatch: Mismatch, still_meets: tuple[str, ...] = ()) -> NoReturn:
        if mismatch.heat_map and self._plans:
            plan = self._plans[0].plan
            heat_map = dataclasses.replace(mismatch.heat_map, tile=(plan.rows, plan.cols))
            mismatch = dataclasses.replace(mismatch, heat_map=heat_map)
        self.verdict.outcome, self.verdict.mismatch = "failed", mismatch
        self.verdict.classes.intersection_update(still_meets)
        raise TrialOverError

    def _first_mismatch(
        self, got: Mapping[str, torch.Tensor], balls: Mapping[str, Ball], check: str, measure: bool = False
    ) -> Mismatch | None:
        for name, result in got.items():
            ratios = comparisons.error_ratios(result, balls[name])
            if measure and result.numel():
                self._measure(result, balls[name], ratios)
            if mismatch := comparisons.bound_mismatch(name, result, balls[name], ratios, check):
                return mismatch
        if self.case.statistical:
            return next(filter(None, (statistical_mismatch(name, got[name], balls[name]) for name in got)), None)
        return None

    def _measure(self, result: torch.Tensor, ball: Ball, ratios: torch.Tensor) -> None:
        verdict = self.verdict
        if not verdict.elements:
            verdict.rms_error = comparisons.relative_rms_error(result, ball)
        verdict.worst_ratio = max(verdict.worst_ratio or 0.0, float(ratios.max()))
        verdict.elements += result.numel()
        verdict.wide += comparisons.count_wide(ball)

    def _meets_relaxed(self, got: Mapping[str, torch.Tensor], model: Model) -> bool:
        return self.case.strict_only() or not self._first_mismatch(got, model("relaxed"), "bound")

    def _matching(
        self, got: Mapping[str, torch.Tensor], mismatch: Mismatch, mistakes: Mapping[str, Model]
    ) -> tuple[str, ...]:
        wrong = {mismatch.output: got[mismatch.output]}
        candidates = ((sentence, model(PRECISIONS[-1])) for sentence, model in mistakes.items())
        return tuple(
            sentence
            for sentence, balls in candidates
            if mismatch.output in balls and not self._first_mismatch(wrong, balls, "bound")
        )

    def _account_for(self, emulation: Emulation) -> None:
        """What the emulator met counts even if the subject caught the exception and carried on."""
        self.emulated_launches += emulation.launches
        trouble = emulation.trouble
        if isinstance(trouble, NotEmulatedError):
            self.verdict = Verdict("not_run", reason=f"{NOT_EMULATED} {trouble}")
            raise TrialOverError from trouble
        if trouble:
            frames = [Frame(file, line, "") for file, line in trouble.statement.lines] if trouble.statement else []
            frame = telling_frame(frames) if frames else None
            message, place = (f"{trouble}{frame.quotation}", frame.place) if frame else (str(trouble), "")
            self.fail(Mismatch(trouble.kind, "call", message, place, located=True))

    def _note_attempt(self, attempt: Attempt) -> None:
        if attempt not in self.attempts:
            self.attempts.append(attempt)
            if self.on_attempt:
                self.on_attempt(attempt)

    def _refusal(self, error: BaseException) -> Verdict | None:
        return exceptions.refusal(error, self.subject) if self.settings.foreign else None

    def _end_on_exception(self, error: BaseException) -> NoReturn:
        if self.settings.foreign and (unchecked := self._refusal(error) or exceptions.interpreter_gap(error)):
            self.verdict = unchecked
            raise TrialOverError from error
        self.fail(exceptions.mismatch_of(error, self.settings.foreign))

    def _check_memory(self) -> None:
        for name, placed, writable in self._placed:
            self.require(not placed.surroundings_changed(), name, "the memory around it was written to", check="memory")
            self.require(writable or not placed.elements_changed(), name, "this input was changed", check="memory")


def _without_backward(message: str) -> Verdict:
    return Verdict("failed", Mismatch("signature", "out", message, "gradient", (_DECLARE_NO_GRADIENTS,)), classes=set())
