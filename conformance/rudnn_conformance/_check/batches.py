"""A run's cases, drawn before any of them runs and dealt into batches and shards."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import PROFILES, RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._check.search import Draw, draw_cases
from rudnn_conformance._judging.suite import Suite


class SeriesKey(NamedTuple):
    suite: str
    dtype: str
    tracked_case: str = ""  # empty for the drawn cases, which share one series


@dataclass(frozen=True)
class Batch:
    """The cases of one stratum and type: one pytest test."""

    suite: Suite
    stratum: Stratum
    dtype: str
    draws: tuple[Draw, ...]
    first_number: int = 0  # the autotune configuration of its first case; each further case takes the next
    added_for: str = ""  # the configuration that this batch was added to check

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.suite.name, self.stratum.name, self.dtype, self.added_for)))

    @property
    def series(self) -> SeriesKey:
        return SeriesKey(self.suite.name, self.dtype, self._title if self.stratum.tracked else "")

    @property
    def _title(self) -> str:
        """The name of a stratum that exists once for each type ends in that type."""
        return self.stratum.name.removesuffix(f", {self.dtype}")


def drawn_cases(suite: Suite, settings: RunSettings) -> list[Case]:
    """Every case that a run would send, in its order."""
    return [draw.case for batch in draw_batches(suite, settings) for draw in batch.draws]


def draw_batches(suite: Suite, settings: RunSettings) -> list[Batch]:
    batches: list[Batch] = []
    drawn: Counter[str] = Counter()
    for stratum in suite.strata(settings):
        count = stratum.count * (1 if stratum.tracked or stratum.huge else PROFILES[settings.profile])
        by_dtype = defaultdict(list)
        for draw in draw_cases(stratum, count, settings.seed, suite.name):
            if not settings.foreign or draw.case.dtype in settings.supports.dtypes:
                by_dtype[draw.case.dtype].append(draw)
        for dtype, draws in by_dtype.items():
            # A tracked case keeps one configuration, or its error would jump from run to run.
            batches.append(
                Batch(suite, stratum, dtype, tuple(draws), 0 if stratum.tracked else settings.seed + drawn[dtype])
            )
            drawn[dtype] += 0 if stratum.tracked else len(draws)
    return batches


def interleave(suites_batches: Iterable[list[Batch]]) -> list[Batch]:
    """All suites advance together, so that a run which is cut short has seen some of each."""
    placed = [(index / len(batches), batch) for batches in suites_batches for index, batch in enumerate(batches)]
    return [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]


def in_shard(batches: list[Batch], shard: tuple[int, int]) -> list[Batch]:
    """Shard I of N. A series lies whole in one shard, so that the shards' records join without arithmetic."""
    index, count = shard
    series = sorted({batch.series for batch in batches}, key=lambda key: (bool(key.tracked_case), key))
    mine = set(series[index - 1 :: count])
    return [batch for batch in batches if batch.series in mine]
