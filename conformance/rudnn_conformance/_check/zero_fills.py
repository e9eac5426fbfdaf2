"""Find the masked loads without `other` whose zeros reach a result, by running a case again with NaN in their place."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable

from rudnn.runtime import SourceLine
from rudnn_conformance._check.requests import CaseRequest
from rudnn_conformance._judging.frames import Frame
from rudnn_conformance._judging.verdict import Verdict

_MOST_STRATA = 16  # each line is tried in one case of this many, since a try costs as much as a case


class ZeroFills:
    def __init__(self, judge: Callable[[CaseRequest], Verdict]) -> None:
        self._judge = judge
        self._tried_in: defaultdict[SourceLine, set[str]] = defaultdict(set)
        self._relied_on: set[SourceLine] = set()

    def warnings(self, request: CaseRequest, verdict: Verdict, stratum: str) -> set[str]:
        """One for each new line at which NaN turns this pass into a failure, or this wrong result into a right one."""
        lines = [line for line in verdict.zero_filled - self._relied_on if self._is_due(line, stratum)]
        if not lines or not (opposite := _opposite_of(verdict)):
            return set()
        for line in lines:
            self._tried_in[line].add(stratum)

        def matter(*poisoned: SourceLine) -> bool:
            again = dataclasses.replace(request, classify=False, explain=False, nan_filled=poisoned)
            return self._judge(again).outcome == opposite

        found = [line for line in lines if len(lines) == 1 or matter(line)] if matter(*lines) else []
        self._relied_on.update(found)
        return {_warning(Frame(*line, "")) for line in found}

    def _is_due(self, line: SourceLine, stratum: str) -> bool:
        return stratum not in self._tried_in[line] and len(self._tried_in[line]) < _MOST_STRATA


def _opposite_of(verdict: Verdict) -> str | None:
    if verdict.outcome == "passed":
        return "failed"
    return "passed" if verdict.mismatch and verdict.mismatch.check == "bound" else None


def _warning(load: Frame) -> str:
    return (
        f"a result depends on the zeros that the masked load at {load.place} gives without `other`. "
        f"Compiled code gives them too, but Triton does not promise it.{load.quotation}"
    )
