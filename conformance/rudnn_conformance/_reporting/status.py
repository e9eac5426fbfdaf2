"""How a run ended. The name opens its verdict line, and the number is its exit status."""

from collections.abc import Iterable
from enum import IntEnum

from rudnn_conformance.history import Outcome


class Status(IntEnum):
    PASSED = 0
    FAILED = 1
    INCOMPLETE = 2

    @classmethod
    def of(cls, outcomes: Iterable[Outcome]) -> "Status":
        """A failure stands even if the run was cut short."""
        seen = set(outcomes)
        return cls.FAILED if "failed" in seen else cls.INCOMPLETE if "not_run" in seen else cls.PASSED

    @classmethod
    def worst(cls, statuses: Iterable["Status"]) -> "Status":
        return max(statuses, key=(cls.PASSED, cls.INCOMPLETE, cls.FAILED).index)

    def line(self, summary: str) -> str:
        return f"{self.name}: {summary}"
