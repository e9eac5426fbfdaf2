"""A stratum: one kind of case."""

from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.case import Case


@dataclass(frozen=True)
class Stratum:
    """A kind of case that every run reaches, whatever its seed.

    Fix only what the stratum is about, and let all else shrink to the plainest case: a failure is then reported
    once, and not once for each stratum.
    """

    name: str
    cases: st.SearchStrategy[Any]
    count: int = 1  # cases in the quick profile; the longer profiles multiply it
    huge: bool = False  # takes gigabytes on a GPU, so such strata run one after another
    tracked: bool = False  # one fixed case, whose error is followed over time beside the peers'

    def __post_init__(self) -> None:
        if not isinstance(self.cases, st.SearchStrategy):
            raise TypeError(
                f"the stratum {self.name!r} needs a Hypothesis strategy of cases, and got {type(self.cases).__name__}; "
                "call strategies.cases for one, or use Stratum.fixed for a single case"
            )
        if type(self.count) is not int or self.count < 1:
            problem = f"got the count {self.count!r}; accepted is an integer from 1 up"
            raise ValueError(f"the stratum {self.name!r} {problem}")

    @classmethod
    def fixed(cls, name: str, case: Case, *, tracked: bool = False) -> "Stratum":
        """The same single case in every run."""
        return cls(name, st.just(case), tracked=tracked)
