"""One case on one subject. A suite's `check` function makes its tensors, calls and comparisons through a Trial."""

import dataclasses
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from rudnn import _runtime
from rudnn_conformance._emulator import Emulation, NotEmulatedError
from rudnn_conformance._engine import comparisons
from rudnn_conformance._engine.case import Case
from rudnn_conformance._engine.conditions import float32_reductions, pinned_tf32, poisoned_allocations, tensor_defaults
from rudnn_conformance._engine.devices import kernels_on
from rudnn_conformance._engine.frames import Frame, telling_frame
from rudnn_conformance._engine.layout import CONTIGUOUS, Layout, Placed
from rudnn_conformance._engine.scope import PRECISIONS, Scope
from rudnn_conformance._engine.statistics import statistical_mismatch
from rudnn_conformance._engine.values import Values
from rudnn_conformance._engine.verdict import NOT_EMULATED, Mismatch, Verdict
from rudnn_reference._ball import Ball

Model = Callable[[str], Mapping[str, Ball]]  # from "strict" or "relaxed" to the ball of each result
Observer = Callable[[str, torch.Tensor, torch.Tensor], None]  # (name, got, the model's value), before any verdict


class TrialOverError(Exception):
    """The verdict is in, so the rest of the case is left out."""


@dataclasses.dataclass
class Trial:
    """The first comparison that fails ends the trial."""

    case: Case
    scope: Scope
    subject: Any
    classify: bool = True  # also try the class that is not required, to name the tightest one met
    explain: bool = True  # look for a known mistake behind a failure
    observer: Observer | None = None
    watch: Callable[[], AbstractContextManager[None]] = nullcontext  # around each call of the subject
    compile_only: bool = False  # launches compile and do not run, so there is nothing to compare

    def __post_init__(self) -> None:
        self.device = torch.device("cuda" if self.scope.device == "cuda" else "cpu")
        self.values = Values(self.case.seed)
        self.verdict = Verdict()
        self.emulated_launches = 0
        self._subjects_defaults = torch.empty(0)
        self._placed: list[tuple[str, Placed, bool]] = []
        self._plans: list[_runtime.PlanChoice] = []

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
        return placed.tensor

    @contextmanager
    def running(self, *, tf32: bool | None = None) -> Iterator[None]:
        """Call the subject, forward and backward, in here: an exception raised inside is the subject's.

        The case's plan is forced, Triton kernels on CPU tensors are interpreted or emulated with bounds checks,
        fresh tensors hold NaN, and torch's TF32 flags are pinned to `tf32`, or else to what the subject declares.
        """
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(tensor_defaults(self._subjects_defaults.device, self._subjects_defaults.dtype))
            stack.enter_context(pinned_tf32(self.scope.supports.tf32 if tf32 is None else tf32))
            stack.enter_context(float32_reductions())
            self._plans = stack.enter_context(_runtime.recorded_plans())
            if self.case.plan:
                stack.enter_context(_runtime.forced_plan(**dict(self.case.plan)))
            if not self.compile_only:
                stack.enter_context(poisoned_allocations())
            emulation = (
                Emulation() if self.compile_only else stack.enter_context(kernels_on(self.scope, self.case.seed))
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
        """The gradient of each of `inputs` under the same name, zeros where it is unused. Call it while `running`."""
        outputs = [results] if isinstance(results, torch.Tensor) else results
        if not any(output.requires_grad for output in outputs):
            hint = "If it has no backward pass, declare that: Supports(gradients=False), or --no-gradients."
            self.fail(Mismatch("signature", "out", "the result does not require a gradient", "gradient", (hint,)))
        found = torch.autograd.grad(results, list(inputs.values()), upstream, retain_graph, materialize_grads=True)
        return dict(zip(inputs, found, strict=True))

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
        demotes_only = self.case.strict_only() and self.scope.precision == "relaxed"
        required = "strict" if self.case.strict_only() else self.scope.precision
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

    def _end_on_exception(self, error: BaseException) -> NoReturn:
        if isinstance(error, NotImplementedError) and self.scope.foreign:
            self.verdict = Verdict("unsupported", reason=str(error) or "NotImplementedError")
            raise TrialOverError from error
        chain = [error]
        while (cause := chain[-1].__cause__) and cause not in chain:  # Triton wraps what a kernel raises
            chain.append(cause)
        stack = [entry for link in chain for entry in traceback.extract_tb(link.__traceback__)]
        frame = telling_frame([Frame(entry.filename, entry.lineno or 0, entry.name) for entry in reversed(stack)])
        said = f"{type(error).__name__}: {str(error)[:2000]}".removesuffix(": ")
        wording = re.sub(r"b?float|[\W\d]", "", said)  # whatever the sizes and types that it names
        strayed = "illegal memory access" in said or any(isinstance(link, _runtime.OutOfBoundsError) for link in chain)
        helps = frame.is_theirs or not self.scope.foreign  # a call that their signature refuses has no frame of theirs
        message = f"{said} (at {frame.place}){frame.quotation}" if helps else said
        self.fail(
            Mismatch("exception", "call", message, f"{wording} at {frame.place}", located=True, out_of_bounds=strayed)
        )

    def _check_memory(self) -> None:
        for name, placed, writable in self._placed:
            self.require(not placed.surroundings_changed(), name, "the memory around it was written to", check="memory")
            self.require(writable or not placed.elements_changed(), name, "this input was changed", check="memory")
