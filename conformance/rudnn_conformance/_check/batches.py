"""A run's cases, drawn before any of them runs and dealt into batches and shards."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

from hypothesis import strategies as st

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import PROFILES, RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._cases.supports import DTYPE_NAMES
from rudnn_conformance._check.search import Draw, different_draws, draw_cases
from rudnn_conformance._check.sizes import cost_of
from rudnn_conformance._judging.suite import Operation, Suite
from rudnn_conformance.history import FAILED_BEFORE

_SPARES_PER_CASE = 3
_DRAWN_PER_SEARCHED = 5
_FEWEST_SEARCHED = 60  # Hypothesis starts to climb halfway through


class SeriesKey(NamedTuple):
    suite: str
    dtype: str
    tracked_case: str = ""  # empty for the drawn cases, which share one series


@dataclass(frozen=True)
class Batch:
    """The cases of one stratum and type, which JUnit shows as one test."""

    suite: Suite
    stratum: Stratum
    dtype: str
    draws: tuple[Draw, ...]
    first_number: int = 0  # the autotune configuration of its first case; each further case takes the next
    label: str = ""  # tells it from other batches of its stratum and type

    @property
    def searches(self) -> bool:
        """Whether Hypothesis chooses the cases as they run, up to the stratum's count."""
        return not self.draws

    @property
    def size(self) -> int:
        return len(self.draws) or self.stratum.count

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.suite.name, self.stratum.name, self.dtype, self.label)))

    @property
    def series(self) -> SeriesKey:
        return SeriesKey(self.suite.name, self.dtype, self._title if self.stratum.tracked else "")

    def spares(self, seed: int) -> Iterator[Draw]:
        """Other cases of its stratum and type, to send in place of those that are refused."""
        if self.label or self.stratum.tracked:  # these are about their very cases
            return iter(())
        most, drawn = _SPARES_PER_CASE * len(self.draws), {draw.case for draw in self.draws}
        draws = different_draws(self.stratum, most, seed, f"{self.suite.name}/spare {self.dtype}")
        return islice((draw for draw in draws if draw.case.dtype == self.dtype and draw.case not in drawn), most)

    @property
    def _title(self) -> str:
        """The name of a stratum that exists once for each type ends in that type."""
        return self.stratum.name.removesuffix(f", {self.dtype}")


def drawn_cases(suite: Suite, settings: RunSettings) -> list[Case]:
    """Every case that a run would send, in its order."""
    return [draw.case for batch in draw_batches(suite, settings) for draw in batch.draws]


def draw_batches(suite: Suite, settings: RunSettings, deadline: float = math.inf) -> list[Batch]:
    """No case runs after the `deadline`, so from then on it draws only as many as the quick profile does."""
    if settings.supports.narrows_calls and not (isinstance(suite, Operation) and suite.fits_cases):
        raise ValueError(
            f"always, length_multiple and max_queries do not apply to {suite.name}; "
            "raise NotImplementedError for a call instead"
        )
    batches: list[Batch] = []
    drawn: Counter[str] = Counter()
    for stratum in suite.strata(settings):
        stays_small = stratum.tracked or stratum.huge or time.monotonic() > deadline
        count = stratum.count * (1 if stays_small else PROFILES[settings.profile])
        by_dtype = _by_declared_type(draw_cases(stratum, count, settings.seed, suite.name), suite, stratum, settings)
        for dtype, draws in by_dtype.items():
            # A tracked case keeps one configuration, or its error would jump from run to run.
            batches.append(
                Batch(suite, stratum, dtype, tuple(draws), 0 if stratum.tracked else settings.seed + drawn[dtype])
            )
            drawn[dtype] += 0 if stratum.tracked else len(draws)
    return batches


def _by_declared_type(
    draws: list[Draw], suite: Suite, stratum: Stratum, settings: RunSettings
) -> dict[str, list[Draw]]:
    opening, by_dtype = f"the stratum {stratum.name!r} of {suite.name} draws", defaultdict(list)
    for draw in draws:
        if type(draw.case) is not suite.case_type:
            raise ValueError(f"{opening} {type(draw.case).__name__}, not {suite.case_type.__name__}")
        if settings.foreign and draw.case.dtype not in DTYPE_NAMES:
            raise ValueError(f"{opening} the dtype {draw.case.dtype!r}; accepted are the names {DTYPE_NAMES}")
        if not settings.foreign or draw.case.dtype in settings.supports.dtypes:
            by_dtype[draw.case.dtype].append(draw)
    if not by_dtype:  # what it is there to find would go unseen
        raise ValueError(f"{opening} no type that the function declares; take it from settings.supports.dtypes")
    return by_dtype


def searches_of(batches: Iterable[Batch], settings: RunSettings) -> Iterator[Batch]:
    """For one suite: a search in each type, through the strata that drew that type."""
    by_dtype = defaultdict(list)
    for batch in batches if settings.searches else ():
        if not (batch.stratum.tracked or batch.stratum.huge or all(draw.case.statistical for draw in batch.draws)):
            by_dtype[batch.dtype].append(batch)
    for dtype, sources in by_dtype.items():
        cases = st.one_of([source.stratum.cases for source in sources]).filter(partial(_may_be_searched, dtype))
        count = max(_FEWEST_SEARCHED, sum(source.size for source in sources) // _DRAWN_PER_SEARCHED)
        yield Batch(sources[0].suite, Stratum("search", cases, count), dtype, (), settings.seed)


def _may_be_searched(dtype: str, case: Case) -> bool:
    """Among enough statistical cases, a search would find an unlucky one for any function."""
    return case.dtype == dtype and not case.statistical


def remembered_batches(suite: Suite, cases: Iterable[Case]) -> Iterator[Batch]:
    for number, case in enumerate(cases, 1):
        stratum = Stratum(FAILED_BEFORE, st.just(case), huge=True)  # as any of them may be
        yield Batch(suite, stratum, case.dtype, (*draw_cases(stratum, 1, 0, suite.name),), case.autotune, str(number))


def cheapest_first(batches: Iterable[Batch]) -> list[Batch]:
    """A tracked case comes late: the peers run it too, and a failure in it cannot be shrunk."""

    def rank(batch: Batch) -> tuple[bool, bool, int]:
        return batch.stratum.huge, batch.stratum.tracked, sum(cost_of(draw.case) for draw in batch.draws) // batch.size

    return sorted(batches, key=rank)


def interleave(suites_batches: Iterable[list[Batch]]) -> list[Batch]:
    """All suites advance together, so that a run which is cut short has seen some of each."""
    placed = [(index / len(batches), batch) for batches in suites_batches for index, batch in enumerate(batches)]
    return [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]


def in_shard(batches: list[Batch], shard: tuple[int, int]) -> list[Batch]:
    """Shard I of N. A series lies whole in one shard, so that the shards' records join without arithmetic."""
    index, count = shard
    # Cases that failed before, which have labels, must not move the split: shards may not all know the same ones.
    drawn = {batch.series for batch in batches if not batch.label}
    series = sorted(drawn, key=lambda key: (bool(key.tracked_case), key))
    shard_of = {key: place % count + 1 for place, key in enumerate(series)}
    return [batch for batch in batches if shard_of.get(batch.series, 1) == index]
