"""Draw cases from a stratum, and shrink those that fail.

Hypothesis's own search opens with the simplest cases and depends on which modules are imported. So its strategies
are fed from a seeded byte stream instead, as a fuzzer would: each case is an even draw, known before anything runs,
and the same in every worker and shard.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._cases.values import raw_stream

_WORDS_PER_CASE = 256
_ATTEMPTS_PER_CASE = 8  # a draw may be rejected by a filter, or repeat an earlier one


@dataclass(frozen=True)
class Draw:
    case: Case
    source: bytes  # what the stratum's strategy made it from


class _StillFailsError(Exception):
    pass


class _OutOfTime(BaseException):
    """Not an Exception, so that Hypothesis lets it through."""


class _Drawer:
    """One Hypothesis test for all strata, since making one takes longer than a draw."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._feed = _as_test(self._draw).hypothesis.fuzz_one_input

    def case_from(self, stratum: Stratum, source: bytes) -> Case | None:
        with self._lock:
            self._cases = stratum.cases
            return None if self._feed(source) is None else self._drawn

    def _draw(self, data: st.DataObject) -> None:
        self._drawn: Case = data.draw(self._cases)


_drawer = cache(_Drawer)


def draw_cases(stratum: Stratum, count: int, seed: int, suite_name: str) -> list[Draw]:
    """`count` different cases, or all that were found where the stratum has fewer."""
    draws: dict[Case, Draw] = {}
    for attempt in range(count * _ATTEMPTS_PER_CASE):
        source = raw_stream(seed, f"{suite_name}/{stratum.name}/{attempt}", _WORDS_PER_CASE).astype("<u8").tobytes()
        if (case := _drawer().case_from(stratum, source)) is not None:
            draws.setdefault(case, Draw(case, source))
        if len(draws) == count:
            break
    if not draws:
        raise RuntimeError(f"the stratum {stratum.name!r} of {suite_name} rejected every draw")
    return list(draws.values())


def shrink(stratum: Stratum, draw: Draw, fails: Callable[[Case], bool], seconds: float) -> Case:
    """The simplest case of the stratum that still `fails`, as far as Hypothesis gets from `draw` in that time."""
    known, simplest, shrinking = {draw.case: True}, draw.case, False
    deadline = time.monotonic() + seconds

    def attempt(data: st.DataObject) -> None:
        nonlocal simplest
        case = data.draw(stratum.cases)
        if case not in known:
            if time.monotonic() > deadline:
                raise _OutOfTime
            known[case] = fails(case)
        if shrinking:
            data.draw(st.booleans())  # older Hypothesis takes a stored case that replays exactly as already shrunk
        if known[case]:
            simplest = case
            raise _StillFailsError

    test = _as_test(attempt)
    with suppress(_StillFailsError):
        test.hypothesis.fuzz_one_input(draw.source)  # puts the case into the test's database
    shrinking = True
    with suppress(_StillFailsError, _OutOfTime):
        test()
    return simplest


def _as_test(body: Callable[[st.DataObject], None]) -> Any:
    @settings(
        database=InMemoryExampleDatabase(),
        phases=(Phase.reuse, Phase.shrink),
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(st.data())
    def test(data: st.DataObject) -> None:
        body(data)

    return test
