"""What a suite gives the engine: strata of cases, and one function that checks a case."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.trial import Trial


@dataclass(frozen=True)
class Stratum:
    """A kind of case that every run reaches, whatever its seed.

    Pin only what the stratum is about, and let all else shrink to the plainest case: a failure is then reported
    once, and not once for each stratum.
    """

    name: str
    cases: st.SearchStrategy[Any]
    count: int = 1  # cases in the quick profile; the longer profiles multiply it
    huge: bool = False  # takes gigabytes on a GPU, so such strata run one after another
    tracked: bool = False  # one fixed case, whose error is followed over time beside the peers'

    @classmethod
    def fixed(cls, name: str, case: Case, *, tracked: bool = False) -> "Stratum":
        """The same single case in every run."""
        return cls(name, st.just(case), tracked=tracked)


@dataclass(frozen=True)
class Suite:
    name: str
    case_type: type[Case]
    strata: Callable[[RunSettings], Iterable[Stratum]]
    check: Callable[[Any, Trial], None]  # (case, trial)
    subject: Callable[..., Any] | None = None  # rudnn's own function; None where `check` launches probe kernels
    operation: str | None = None  # "attention" makes this the suite behind --attention and check_attention
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # with the subject's signature
