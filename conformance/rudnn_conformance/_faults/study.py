"""A whole study: the chosen subjects at their seeds, run by workers and recorded."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rudnn_conformance._cases.values import GENERATOR_VERSION
from rudnn_conformance._devices.choosing import gpu_name
from rudnn_conformance._faults import catalogue
from rudnn_conformance._faults.report import study_report
from rudnn_conformance._faults.subject_run import SubjectRun, measure
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.tables import aligned
from rudnn_conformance._workers.pool import JobError, Pool
from rudnn_conformance.history import Recorder, start_run


class Study:
    """Raises ValueError if the words and the numbers of seeds leave nothing to run."""

    def __init__(self, words: Sequence[str], seed: int, fault_seeds: int, correct_seeds: int) -> None:
        self._subjects = catalogue.select(words)
        # Seed by seed, so that a worker draws each suite's cases once, and a study cut short has seen every fault.
        self._planned = [
            (subject.name, seed + turn)
            for turn in range(max(fault_seeds, correct_seeds))
            for subject in self._subjects
            if turn < (fault_seeds if subject.faulty else correct_seeds)
        ]
        if not self._planned:
            raise ValueError("only correct functions are selected, and --correct-seeds 0 leaves those out")
        # In a record without --keep-going, the tolerances stopped at the suite's alarm.
        selection = [*words, f"--seeds {fault_seeds}", f"--correct-seeds {correct_seeds}", "--keep-going"]
        self._header = partial(start_run, "faults", selection=selection, seed=seed, generator=GENERATOR_VERSION)

    def show_subjects(self) -> None:
        rows = [(subject.suite, subject.kind, subject.name) for subject in self._subjects]
        terminal.show(aligned([("suite", "kind", "subject"), *rows]))

    def run(self, profile: str, device: str, workers: int, history: Path, junit: Path | None) -> None:
        runs = [SubjectRun(name, seed, profile, device) for name, seed in self._planned]
        recorder = Recorder(history, self._header(gpu=gpu_name(device), profile=profile))
        recorder.add(*(run.blank for run in runs))
        with (
            reported(recorder, study_report, junit),
            terminal.progress(len(runs), "runs") as advance,
            Pool(workers) as pool,
        ):
            for done, (run, got) in enumerate(pool.map(measure, runs), 1):
                recorder.add(dataclasses.replace(run.blank, reason=str(got)) if isinstance(got, JobError) else got)
                advance(done, run.name)
