"""Everything that one `rudnn check` was asked to do. Each worker derives the same batches from it."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rudnn_conformance._check.batches import Batch, draw_batches, in_shard, interleave
from rudnn_conformance._check.requests import SuiteRun


@dataclass(frozen=True)
class Job:
    suite_runs: dict[str, SuiteRun]  # by suite
    inputs: str = ""  # a file of captured tensors, which then gives the cases
    shard: tuple[int, int] = (1, 1)
    workers: int = 1
    timeout: float | None = None
    deadline: float = math.inf

    @cached_property
    def all_batches(self) -> list[Batch]:
        """Those of the other shards too."""
        return interleave(self._batches_of(suite_run) for suite_run in self.suite_runs.values())

    @cached_property
    def batches(self) -> list[Batch]:
        return in_shard(self.all_batches, self.shard)

    def _batches_of(self, suite_run: SuiteRun) -> list[Batch]:
        return draw_batches(suite_run.load_suite(self.inputs), suite_run.settings)

    def __getstate__(self) -> dict[str, Any]:
        """Without the batches, whose strategies cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
