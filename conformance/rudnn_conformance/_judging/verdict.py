"""What came of one case."""

from dataclasses import dataclass, field

from rudnn.runtime import Attempt, SourceLine
from rudnn_conformance._cases.settings import PRECISIONS
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance.history import Element, HeatMap, Outcome

# A run is incomplete if the reason why a case was not run opens with one of these.
OUT_OF_TIME = "the time limit was reached"
NOT_INTERPRETED = "the interpreter lacks"
NOT_EMULATED = "the emulator lacks"
NOT_EQUIPPED = "the function needs something that this machine lacks"
TOO_WIDE = "the bounds are too wide to prove anything"
GIVEN_UP = (OUT_OF_TIME, NOT_INTERPRETED, NOT_EMULATED, NOT_EQUIPPED, TOO_WIDE)


class NotRunError(Exception):
    """This machine cannot run the case, for the reason in the message. That is neither a pass nor a failure."""


class SuiteError(CannotRunError):
    """A suite's check or model is at fault, so there is no verdict on the subject."""


@dataclass(frozen=True)
class Suspects:
    """The known mistakes that a wrong result was compared with, each by its sentence. Those that fit are its hints."""

    tried: tuple[str, ...] = ()
    harmful: tuple[str, ...] = ()  # each of these alone would make the result fail, whether or not it fits
    elements: int = 0  # of the result
    right: tuple[str, ...] = ()  # the other results of that call which are within their bounds
    wrong: tuple[str, ...] = ()  # and those which are not


@dataclass(frozen=True)
class Mismatch:
    check: str  # exact, bound, statistics, law, signature, memory, exception, crash, hang, or an emulator's fault
    output: str  # the result or input that it concerns
    message: str
    symptom: str = ""  # tells failures of one check and output apart: "not finite", an exception's type
    hints: tuple[str, ...] = ()  # known mistakes and other conventions that give the same result
    worst: Element | None = None
    heat_map: HeatMap | None = None
    timeout: float | None = None  # of a hang: the seconds that its replay should wait
    located: bool = False  # the symptom names a source line, which says enough to tell it from other failures
    out_of_bounds: bool = False  # of an exception: a kernel went outside its tensors, which is no way to decline
    stray_access: str = ""  # of such an exception: the text of the kernel's line, which other kernels may repeat
    place: str = ""  # of a crash: the source line, which its symptom leaves out
    suspects: Suspects = Suspects()
    source: str = ""  # of a law: the result that `output` was worked out from, as a row's sum is
    nan_origin: str = ""  # the kernel line that the worst element's NaN came from, where that was traced

    @property
    def kind(self) -> tuple[str, str, str]:
        return self.check, self.output, self.symptom

    @property
    def root_kind(self) -> tuple[str, str, str]:
        """A law on a result's sums fails where that result is wrong, and its own bound was too wide to show it."""
        return ("bound", self.source, self.symptom) if self.source else self.kind


@dataclass
class Verdict:
    outcome: Outcome = "passed"
    mismatch: Mismatch | None = None
    reason: str = ""  # why the case was unsupported or not run
    worst_ratio: float | None = None  # the largest error / bound; None if no result had a bound
    rms_error: float | None = None  # of the first bounded result, relative to that result's RMS
    elements: int = 0  # how many were held to a bound
    wide: int = 0  # how many of those had a bound too wide to prove anything
    wide_by_result: tuple[tuple[str, int, int], ...] = ()  # each result's name, with those two counts
    classes: set[str] = field(default_factory=lambda: set(PRECISIONS))  # precision classes not seen to fail
    features: set[str] = field(default_factory=set)  # those that the subject was sent, whatever came of it
    attempts: list[Attempt] = field(default_factory=list)  # of the subject's autotuned kernels
    zero_filled: set[SourceLine] = field(default_factory=set)  # its masked loads that got zeros for want of `other`
    script: str = ""  # where one was asked for, the statements that repeat the failure; if empty, `reason` says why
