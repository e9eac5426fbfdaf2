"""Seeded samples of a check's cases, for measuring what the whole would cost."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from rudnn_conformance import _operations
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import Batch, draw_batches


@dataclass(frozen=True)
class DrawnCase:
    batch: Batch
    case: Case


Drawn = TypeVar("Drawn", bound=DrawnCase)


def all_cases(settings: RunSettings, suites: Sequence[str] = ()) -> list[DrawnCase]:
    batches = (batch for suite in _operations.select(suites) for batch in draw_batches(suite, settings))
    return [DrawnCase(batch, draw.case) for batch in batches for draw in batch.draws]


def sample_of(cases: Sequence[Drawn], one_in: int, seed: int) -> list[Drawn]:
    """Each suite and type gets its part, and so do the huge cases."""
    dealer = random.Random(seed)
    ordered = sorted(
        cases, key=lambda each: (each.batch.stratum.huge, each.batch.suite.name, each.case.dtype, dealer.random())
    )
    return ordered[dealer.randrange(one_in) :: one_in]


def cpu_seconds() -> float:
    """Of this process and its finished children."""
    return sum(os.times()[:4])
