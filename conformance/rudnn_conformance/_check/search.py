"""All that asks Hypothesis for cases: seeded draws, the search for large errors, and shrinking.

Hypothesis's own generator opens with the simplest cases and depends on which modules are imported. So for the draws
its strategies are fed from a seeded byte stream, as a fuzzer would: each case is an even draw, known before anything
runs, and the same in every worker and shard.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import Flaky, Unsatisfiable

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.layout import CONTIGUOUS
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


class _Stop(BaseException):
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
    draws = list(islice(different_draws(stratum, count, seed, suite_name), count))
    if not draws:
        raise ValueError(f"the stratum {stratum.name!r} of {suite_name} rejected every draw")
    return draws


def different_draws(stratum: Stratum, count: int, seed: int, stream: str) -> Iterator[Draw]:
    """All that come of as many attempts as `count` cases may take."""
    seen: set[Case] = set()
    for attempt in range(count * _ATTEMPTS_PER_CASE):
        source = raw_stream(seed, f"{stream}/{stratum.name}/{attempt}", _WORDS_PER_CASE).astype("<u8").tobytes()
        if (case := _drawer().case_from(stratum, source)) is not None and case not in seen:
            seen.add(case)
            yield Draw(case, source)


class Shrinker:
    """Keeps the `simplest` case that still `fails`, as far as Hypothesis gets by the deadline."""

    def __init__(self, failing: Case, fails: Callable[[Case], bool], deadline: float) -> None:
        self.simplest, self._known = failing, {failing: True}
        self._fails, self._deadline = fails, deadline

    def start_from(self, stratum: Stratum, draw: Draw) -> None:
        def attempt(data: st.DataObject) -> None:
            case = data.draw(stratum.cases)
            if is_stored:
                data.draw(st.booleans())  # Hypothesis takes a stored case that replays exactly as already shrunk
            self.attempt(case)

        test, is_stored = _as_test(attempt), False
        with suppress(_StillFailsError):
            test.hypothesis.fuzz_one_input(draw.source)  # puts the case into the test's database
        is_stored = True
        _run(test)

    def strip(self, deadline: float) -> None:
        """Take away the gradients and layouts that the stratum fixes. Any function must do without them."""
        self._deadline, fields = deadline, vars(self.simplest)
        plainer: dict[str, Any] = {"gradients": ()} if isinstance(fields.get("gradients"), tuple) else {}
        plainer |= {name: CONTIGUOUS for name in fields if getattr(type(self.simplest), name) == CONTIGUOUS}
        for name, value in plainer.items():
            with suppress(_StillFailsError, _Stop):
                self.attempt(replace(self.simplest, **{name: value}))

    def attempt(self, case: Case) -> None:
        if case not in self._known:
            if time.monotonic() > self._deadline:
                raise _Stop
            self._known[case] = self._fails(case)
        if self._known[case]:
            self.simplest = case
            raise _StillFailsError


def search(
    cases: st.SearchStrategy[Any], count: int, seed: int, try_case: Callable[[Case], float | Shrinker | None]
) -> None:
    """Let Hypothesis choose up to `count` cases, climbing towards the highest figure that `try_case` returns.

    None ends the search. So does a Shrinker, once Hypothesis has shrunk that case with it.
    """
    tried: set[Case] = set()
    shrinker: Shrinker | None = None

    def attempt(data: st.DataObject) -> None:
        nonlocal shrinker
        case = data.draw(cases)
        if shrinker is None:
            hypothesis.assume(case not in tried)  # many choices give the same case, which must not use up the count
            tried.add(case)
            try:
                outcome = try_case(case)
            except Exception as error:  # which Hypothesis would take for a failure to shrink
                raise _Stop(error) from None
            match outcome:
                case None:
                    raise _Stop
                case Shrinker() as found:
                    shrinker = found
                case figure:
                    hypothesis.target(figure)
                    return
        shrinker.attempt(case)

    _run(hypothesis.seed(seed)(_as_test(attempt, (Phase.generate, Phase.target, Phase.shrink), count)))


def _run(test: Callable[[], None]) -> None:
    try:
        with suppress(_StillFailsError, Flaky, Unsatisfiable):
            test()
    except _Stop as stop:
        for error in stop.args:
            raise error from error.__cause__


def _as_test(
    body: Callable[[st.DataObject], None], phases: tuple[Phase, ...] = (Phase.reuse, Phase.shrink), count: int = 100
) -> Any:
    @hypothesis.settings(
        database=InMemoryExampleDatabase(),
        phases=phases,
        max_examples=count,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(st.data())
    def test(data: st.DataObject) -> None:
        body(data)

    return test
