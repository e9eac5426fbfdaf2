"""One case on one subject. A suite's `check` function makes its tensors, calls and comparisons through a Trial."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from rudnn import runtime
from rudnn.runtime import Attempt, Selection, selecting
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.features import layout_features
from rudnn_conformance._cases.layout import CONTIGUOUS, Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.values import Values
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance._devices.conditions import torch_conditions
from rudnn_conformance._devices.emulator import Emulation
from rudnn_conformance._devices.poison import poisoned_allocations
from rudnn_conformance._judging import comparisons, exceptions, misreadings
from rudnn_conformance._judging.bounds import Held, Model, balls_of
from rudnn_conformance._judging.derived_call import check_derived
from rudnn_conformance._judging.placed import Placed
from rudnn_conformance._judging.verdict import Mismatch, NotRunError, SuiteError, Verdict

Observer = Callable[[str, torch.Tensor, torch.Tensor], None]  # (name, got, the model's value), before any verdict


class TrialOverError(Exception):
    """The verdict is in, so the rest of the case is left out."""


@dataclasses.dataclass
class Trial:
    """One case on one function, the `subject`. The first comparison that fails ends the trial.

    A check draws from `values`, puts them on the device with `place`, notes features with `sends`, and ends with
    `check_call`. For special needs there are `running`, `gradients`, `bounded`, `exact` and `require`.
    These, `case` and `subject` are public. All else may change.
    """

    case: Case
    settings: RunSettings
    subject: Any
    model: Any = None
    classify: bool = True  # also try the class that is not required, to name the tightest one met
    explain: bool = True  # look for a known mistake behind a failure
    observer: Observer | None = None
    watch: Callable[[], AbstractContextManager[None]] = nullcontext  # around each call of the subject
    on_attempt: Callable[[Attempt], None] | None = None  # before each autotuned launch, which may end the process
    compile_only: bool = False  # launches compile and do not run, so there is nothing to compare
    nan_filled: tuple[runtime.SourceLine, ...] = ()  # masked loads of someone else's that get NaN, as rudnn's do

    def __post_init__(self) -> None:
        self.device = torch.device("cuda" if self.settings.device == "cuda" else "cpu")
        self.values = Values(self.case.seed)
        self.verdict = Verdict()
        self._unwrapped_subject, self._called, self._compared = self.subject, self.subject is None, False
        self.subject = None if self.subject is None else self._noting_calls(self.subject)
        self._emulated_launches = self._unfinished = 0  # the second counts comparisons that an exception cut short
        self._features = {self.case.dtype}  # that the subject was sent
        self._attempts: list[Attempt] = []
        self._zero_filled: list[set[runtime.SourceLine]] = []  # for each call
        self._backward_verdict: Verdict | None = None  # on a backward pass that is missing or declined
        self._selection = Selection(self.case.autotune, self._note_attempt)
        self._subjects_defaults = torch.empty(0)  # has the default device and type that the subject expects
        self._placed: list[tuple[str, Placed, bool]] = []
        self._stray: runtime.OutOfBoundsError | None = None
        self._plans: list[runtime.PlanChoice] = []
        self._earlier_plans = self._plans

    @property
    def simulates(self) -> bool:
        """Whether the subject's Triton kernels, if it has any, run on the CPU: interpreted or emulated."""
        return self.device.type == "cpu" and not self.compile_only

    @property
    def inputs_changed(self) -> bool:
        return any(placed.elements_changed() for _, placed, _ in self._placed)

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
        self._features.update(layout_features(layout, values.ndim))
        return placed.tensor

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The name under which this tensor, or the one that it is a view of, was placed."""
        return next((name for name, placed, _ in self._placed if placed.holds(tensor)), None)

    def sends(self, **features: object) -> None:
        """Note which of the operation's features this case has: those whose value is true."""
        self._features.update(name for name, holds in features.items() if holds)

    def check_call(self, /, *arguments: Any, grad_out: Any = None, **options: Any) -> dict[str, torch.Tensor]:
        """Call the subject, hold its results to the model of the same call, and return them by name.

        The model also gets `precision`. It returns a Ball, named "out", or a dict of Balls in the order of the
        subject's tuple. A result has the case's type, unless the model gives `(ball, dtype)` for it.
        `grad_out` is the gradient that arrives at the result; for several, a tuple, with None for one that has none.
        If the subject declares gradients, the model gets it too, and must then add "dx" for each floating argument
        that came from `place("x", ...)`.
        """
        self._unfinished += 1
        got = check_derived(self, arguments, options, grad_out)
        self._unfinished -= 1
        return got

    @contextmanager
    def running(self, *, tf32: bool = False) -> Iterator[None]:
        """Call the subject, forward and backward, in here: an exception raised inside is the subject's.

        The case's plan or autotune configuration is forced, and fresh tensors hold NaN. Triton kernels on CPU tensors
        are interpreted or emulated with bounds checks. TF32 is off unless it is declared, or `tf32`.
        """
        with ExitStack() as stack:
            stack.enter_context(torch_conditions(self._subjects_defaults, self.settings.supports.tf32 or tf32))
            self._earlier_plans, self._plans = self._plans, stack.enter_context(runtime.recorded_plans())
            if self.case.plan:
                stack.enter_context(runtime.forced_plan(**dict(self.case.plan)))
            emulation = Emulation()
            if not self.compile_only:
                stack.enter_context(poisoned_allocations())
                stack.enter_context(selecting(self._selection))
                emulation = stack.enter_context(kernels_on(self.settings, self.case.seed))
            if self.settings.foreign:
                self._zero_filled.append(stack.enter_context(runtime.zero_filling(but=self.nan_filled)))
            try:
                with self.watch():
                    yield
                    if self.device.type == "cuda":
                        torch.cuda.synchronize()
            except (TrialOverError, NotRunError, SuiteError):
                raise
            except (Exception, SystemExit) as error:
                if self.compile_only:
                    raise
                self._account_for(emulation)
                self._end_on_exception(error)
            self._account_for(emulation)
        for name, placed, writable in self._placed:
            self.require(not placed.surroundings_changed(), name, "the memory around it was written to", check="memory")
            self.require(writable or not placed.elements_changed(), name, "this input was changed", check="memory")

    def gradients(
        self, results: Any, upstream: Any, inputs: Mapping[str, torch.Tensor], *, retain_graph: bool = False
    ) -> dict[str, torch.Tensor]:
        """The gradient of each of `inputs` under the same name, zeros where it is unused. Call it while `running`.

        If the backward pass is missing or declined there are none, and the trial goes on to judge the forward results.
        """
        self.sends(gradients=True)
        self._plans = self._plans or self._earlier_plans  # a heat map shows the forward pass's tiles
        outputs = [results] if isinstance(results, torch.Tensor) else results
        if not any(output.requires_grad for output in outputs):
            self._backward_verdict = exceptions.without_backward("the result does not require a gradient")
            return {}
        try:
            found = torch.autograd.grad(results, list(inputs.values()), upstream, retain_graph, materialize_grads=True)
        except RuntimeError as error:
            if declined := self._refusal(error):
                self._backward_verdict = self._backward_verdict or declined
            elif exceptions.lacks_backward(error) and not self.compile_only:
                self._backward_verdict = exceptions.without_backward(f"it has no backward pass: {error}")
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

    @contextmanager
    def suspecting(self, mistakes: Mapping[str, misreadings.Reads]) -> Iterator[None]:
        """An access out of bounds in this block is compared with these mix-ups of strides, each under its sentence."""
        try:
            yield
        except TrialOverError:
            if self.explain and self._stray and self.verdict.mismatch:
                self.verdict.mismatch = misreadings.diagnosed(self.verdict.mismatch, self._stray, mistakes)
            raise

    def require(self, holds: bool, name: str, message: str, *, check: str = "law") -> None:
        """Fail unless `holds`. The report gives `name`, then `message`."""
        self._compared |= check != "memory"  # which is checked after any call
        if not holds and not self.compile_only:
            self.fail(Mismatch(check, name, f"{name}: {message}"))

    def exact(self, name: str, got: Any, expected: torch.Tensor, *, check: str = "exact") -> None:
        """The same shape and values, whatever the types."""
        self._compared = True
        if self.compile_only:
            return
        if mismatch := comparisons.signature_mismatch(name, got, expected.shape):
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
        mistakes: Mapping[str, Model] | Iterable[tuple[str, Model]] = (),
        check: str = "bound",
        positions: Mapping[str, comparisons.Positions] | None = None,
        source: str = "",
    ) -> None:
        """Hold each result in `got` to the model's ball of that name, and in a statistical case to its σ as well.

        `model` takes "strict" or "relaxed". Results have the case's type unless `dtypes` names another. `mistakes` maps
        a sentence, such as "The mask is inverted.", to a model with that mistake; a failure's report quotes one that
        the results fit. If only part of a result is held, `positions` lets the report give an index in the whole.
        If `got` was worked out from a result, such as its sums, `source` names that result.
        """
        self._compared |= bool(got)
        if self.compile_only:
            return
        self._unfinished += 1
        demotes_only = self.case.strict_only() and self.settings.precision == "relaxed"
        required = "strict" if self.case.strict_only() else self.settings.precision
        # What meets strict meets relaxed too, so trying strict first spares such a subject the second model.
        hopeful = required == "relaxed" and self.classify
        balls = balls_of(model, "strict" if hopeful else required, got)
        for name, result in got.items():
            dtype = (dtypes or {}).get(name, self.case.torch_dtype)
            if mismatch := comparisons.signature_mismatch(name, result, balls[name].shape, dtype):
                self.fail(mismatch)
            if self.observer:
                self.observer(name, result.detach(), balls[name].mid)
        held = Held(got, check, self.case.statistical, positions or {})
        figures_so_far = dataclasses.replace(self.verdict)
        mismatch = held.first_mismatch(balls, None if demotes_only else self.verdict)
        if mismatch and hopeful:
            self.verdict = figures_so_far
            self.verdict.classes.discard("strict")
            mismatch = held.first_mismatch(balls := balls_of(model, required, got), self.verdict)
        if mismatch and demotes_only:
            self.verdict.classes.discard("strict")
        elif mismatch:
            only_relaxed = required == "strict" and self.classify
            if only_relaxed and not self.case.strict_only():
                only_relaxed = not held.first_mismatch(balls_of(model, "relaxed", got))
            if self.explain and not only_relaxed:
                mismatch = held.diagnosed(mismatch, balls, dict(mistakes))
            self.fail(dataclasses.replace(mismatch, source=source), still_meets=("relaxed",) if only_relaxed else ())
        self._unfinished -= 1

    def fail(self, mismatch: Mismatch, still_meets: tuple[str, ...] = ()) -> NoReturn:
        if mismatch.heat_map and self._plans:
            tile = self._plans[0].plan.rows, self._plans[0].plan.cols
            mismatch = dataclasses.replace(mismatch, heat_map=dataclasses.replace(mismatch.heat_map, tile=tile))
        self.verdict.outcome, self.verdict.mismatch = "failed", mismatch
        self.verdict.classes.intersection_update(still_meets)
        raise TrialOverError

    def conclusion(self) -> Verdict:
        """The verdict, once the check has ended. Raises SuiteError where a pass would prove nothing."""
        verdict = self.verdict
        if verdict.outcome == "passed" and self._backward_verdict:
            verdict = self._backward_verdict
        if verdict.outcome == "passed":
            if not self._called or not self._compared:
                lack = "compares nothing" if self._called else "never calls the function under test"
                raise SuiteError(f"the check {lack}; end it with trial.check_call")
            if self._unfinished:
                raise SuiteError("the check caught an exception from the model or the comparison, and went on")
            if self.settings.emulated and self.settings.foreign and not self._emulated_launches:
                raise NotRunError("the function launched no Triton kernel, so there was nothing to emulate")
        verdict.zero_filled = set().union(*self._zero_filled)
        return dataclasses.replace(verdict, features=self._features, attempts=self._attempts)

    def _noting_calls(self, subject: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(subject, updated=())
        def noting(*arguments: Any, **options: Any) -> Any:
            self._called = True
            return subject(*arguments, **options)

        return noting

    def _account_for(self, emulation: Emulation) -> None:
        """What the emulator met counts even if the subject caught the exception and carried on."""
        self._emulated_launches += emulation.launches
        if found := exceptions.verdict_on_trouble(emulation):
            if found.mismatch:
                self.fail(found.mismatch)
            self.verdict = found
            raise TrialOverError from emulation.trouble

    def _note_attempt(self, attempt: Attempt) -> None:
        if attempt not in self._attempts:
            self._attempts.append(attempt)
            if self.on_attempt:
                self.on_attempt(attempt)

    def _refusal(self, error: BaseException) -> Verdict | None:
        return exceptions.refusal(error, self._unwrapped_subject) if self.settings.foreign else None

    def _end_on_exception(self, error: BaseException) -> NoReturn:
        if self.settings.foreign and (unchecked := self._refusal(error) or exceptions.gap_behind(error)):
            self.verdict = unchecked
            raise TrialOverError from error
        self._stray = exceptions.stray_behind(error)
        self.fail(exceptions.mismatch_of(error, self.settings.foreign))
