"""Everything that one `rudnn check` was asked to do, and the workers that do it."""

import math
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property

from rudnn_conformance._check.batches import (
    Batch,
    cheapest_first,
    draw_batches,
    in_shard,
    interleave,
    remembered_batches,
    searches_of,
)
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.examples import Examples
from rudnn_conformance._check.isolation import Isolated, Seat
from rudnn_conformance._check.known.entries import Known
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.tally import Tally
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, Worker

OnBatch = Callable[[Batch, Tally | JobError], None]  # the error is that of the suite's own code


@dataclass(frozen=True)
class CheckJob:
    suite_runs: dict[str, SuiteRun]  # by suite
    inputs: str = ""  # a file of captured tensors, which then gives the cases
    shard: tuple[int, int] = (1, 1)
    workers: int = 1
    timeout: float | None = None
    deadline: float = math.inf
    examples: Examples | None = None
    known: Known = field(default_factory=Known)
    fail_fast: bool = False

    @cached_property
    def all_batches(self) -> list[Batch]:
        """Those of the other shards too: first the cases that have failed before, and last the searches."""
        remembered: list[Batch] = []
        searches: list[Batch] = []
        drawn = []
        for suite_run in self.suite_runs.values():
            suite = suite_run.load_suite(self.inputs)
            cases = list(self.known.own_cases(suite_run, suite.case_type).values())
            cases += self.examples.cases_of(suite_run, suite.case_type) if self.examples else ()
            remembered += remembered_batches(suite, dict.fromkeys(cases))
            drawn.append(draw_batches(suite, suite_run.settings, self.deadline))
            searches += () if self.inputs else searches_of(drawn[-1], suite_run.settings)
        return [*remembered, *interleave(map(cheapest_first, drawn)), *searches]

    @cached_property
    def batches(self) -> list[Batch]:
        return in_shard(self.all_batches, self.shard)

    def require_subjects(self) -> None:
        """Raises CannotRunError for one that does not load."""
        with closing(Worker(self.deadline)) as worker, suppress(OutOfTimeError):
            for suite_run in self.suite_runs.values():
                if suite_run.spec:
                    Isolated(worker, self.timeout).load(suite_run)

    def confirm_known(self) -> None:
        """Every shard does this for itself, so that all accept the same failures."""
        with closing(Worker(self.deadline)) as worker:
            judge = Isolated(worker, self.timeout).judge
            for suite_run in self.suite_runs.values() if self.known.entries else ():
                try:
                    self.known.confirm(suite_run, suite_run.load_suite().case_type, judge)
                except JobError as error:
                    raise CannotRunError(f"{self.known.name} has a case that the suite cannot make: {error}") from error

    def run(self, on_batch: OnBatch, afterwards: Iterable[Batch]) -> None:
        """`on_batch` is called in this thread. Each batch `afterwards` is asked for once all before it are in."""
        # Huge cases take gigabytes on a GPU, which the process then keeps, so the first worker gets them all.
        huge = deque(batch for batch in self.batches if batch.stratum.huge and self.workers > 1)
        others = deque(batch for batch in self.batches if not (batch.stratum.huge and self.workers > 1))
        done: queue.SimpleQueue[tuple[Batch, Tally, BaseException | None]] = queue.SimpleQueue()

        def work(checker: Checker, *queues: deque[Batch]) -> None:
            for batch in _taken_from(queues):
                tally = Tally()
                try:
                    done.put((batch, checker.run(self.suite_runs[batch.suite.name], batch, tally), None))
                except BaseException as error:
                    done.put((batch, tally, error))
                if self.fail_fast and tally.findings:
                    return

        def collect() -> bool:
            """Whether the run goes on."""
            batch, tally, error = done.get()
            if error and not isinstance(error, JobError):
                raise error
            if tally.unaccepted or not error:
                on_batch(batch, tally)
            if isinstance(error, JobError):
                on_batch(batch, error)
            return not (self.fail_fast and tally.findings)

        with Pool(self.workers, self.deadline) as pool:
            judges = (Isolated(one, self.timeout, Seat(n, self.workers)).judge for n, one in enumerate(pool.workers))
            checkers = [Checker(judge, self.deadline, self.known, self.fail_fast) for judge in judges]
            try:
                for checker in checkers:
                    pool.threads.submit(work, checker, *([huge, others] if checker is checkers[0] else [others]))
                if not all(collect() for _ in self.batches):
                    return
            finally:
                huge.clear()
                others.clear()
            for batch in afterwards:
                pool.threads.submit(work, checkers[0], deque([batch]))
                if not collect():
                    return


def _taken_from(queues: Iterable[deque[Batch]]) -> Iterator[Batch]:
    for waiting in queues:
        with suppress(IndexError):
            while True:
                yield waiting.popleft()
