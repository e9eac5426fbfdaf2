"""What is checked: a suite of cases, and the operation, which is a suite that anyone's function can be put through."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rudnn_conformance._cases.case import Case, require_replayable
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._judging.faults import SeededFaults
from rudnn_conformance._judging.trial import Trial


@dataclass(frozen=True)
class Suite:
    name: str
    case_type: type[Case]
    strata: Callable[[RunSettings], Iterable[Stratum]]
    check: Callable[[Any, Trial], None]  # (case, trial)
    subject: Callable[..., Any] | None = None  # rudnn's own function; None where `check` launches probe kernels
    model: Callable[..., Any] | None = None
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # with the subject's signature


@dataclass(frozen=True)
class CaptureFormat:
    """How `rudnn check --inputs` checks an operation on the tensors in a file. Each function takes the file's path."""

    case_type: type[Case]
    strata: Callable[[str, RunSettings], Iterable[Stratum]]  # raises ValueError for a file that cannot be checked
    check: Callable[[Any, Trial], None]
    describe: Callable[[str, RunSettings], list[str]]  # how the file is read, and how much of it is checked
    recognises: Callable[[str], bool]  # whether its tensors' names are this operation's


@dataclass(frozen=True, kw_only=True)
class Operation(Suite):
    """All that rudnn needs to check any function that computes one thing.

    name: what reports and records call it. It also seeds the draws.
    case_type: a frozen, keyword-only dataclass that extends `Case`.
    strata: from a run's settings to the kinds of case that it must reach.
    check: takes a case and a `Trial`, through which it makes the tensors and calls the function.
    model: the function again, in ball arithmetic. It also takes `precision`, and `grad_out` if it has gradients.
    features: names that `check` passes to `trial.sends`. The verdict names each that no checked case had.
    differentiable: False if the operation has no gradients, so that the verdict does not miss them.
    signatures: the values of `Supports.signature` in which `check` can call a function, beside its usual way.
    fits_cases: whether `strata` and `check` keep to the `always`, `length_multiple` and `max_queries` of `Supports`.
    peers: other functions, by name, whose error is recorded beside yours in a tracked stratum.
    faults: wrong and correct functions, on which `rudnn faults` measures `strata` and `check`.
    more_faults: further sets of those, for functions with other declarations.
    """

    model: Callable[..., Any] = field()
    features: tuple[str, ...] = ()
    differentiable: bool = True
    signatures: tuple[str, ...] = ()
    fits_cases: bool = False
    capture: CaptureFormat | None = None
    faults: SeededFaults | None = None
    more_faults: tuple[SeededFaults, ...] = ()

    def require_signature(self, signature: str | None) -> None:
        if signature is not None and signature not in self.signatures:
            raise ValueError(f"the signature {signature} does not apply to {self.name}")

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w .-]*", self.name):
            raise ValueError(f"name got {self.name!r}; accepted are letters, digits, spaces and the signs _ . -")
        require_replayable(self.case_type)
        for role in ("strata", "check", "model"):
            if not callable(given := getattr(self, role)):
                raise TypeError(f"{role} must be a function, got a {type(given).__name__}")
        if isinstance(self.features, str):
            raise TypeError(f"features must be a tuple of names, such as ({self.features!r},)")
