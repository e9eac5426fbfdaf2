"""A whole study: the chosen subjects at their seeds, run by workers and recorded."""

import dataclasses

from rudnn_conformance._cases.values import GENERATOR_VERSION
from rudnn_conformance._devices.choosing import gpu_name
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._faults import catalogue
from rudnn_conformance._faults.report import study_report
from rudnn_conformance._faults.subject_run import SubjectRun, measure
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.run_options import RunOptions
from rudnn_conformance._reporting.text import aligned
from rudnn_conformance._workers.pool import JobError, Pool


def run_study(words: list[str], options: RunOptions, fault_seeds: int, correct_seeds: int, *, only_list: bool) -> None:
    subjects = catalogue.select(words)
    # Seed by seed, so that a worker draws each suite's cases once, and a study cut short has seen every fault.
    runs = [
        SubjectRun(subject.name, options.seed + turn, options.profile, options.device)
        for turn in range(max(fault_seeds, correct_seeds))
        for subject in subjects
        if turn < (fault_seeds if subject.faulty else correct_seeds)
    ]
    if not runs:
        raise CannotRunError("only correct functions are selected, and --correct-seeds 0 leaves those out")
    if only_list:
        terminal.show(aligned([("suite", "kind", "subject"), *((one.suite, one.kind, one.name) for one in subjects)]))
        return
    # In a record without --keep-going, the tolerances stopped at the suite's alarm.
    selection = [*words, f"--seeds {fault_seeds}", f"--correct-seeds {correct_seeds}", "--keep-going"]
    recorder = options.recorder("faults", selection, gpu=gpu_name(options.device), generator=GENERATOR_VERSION)
    recorder.add(*(run.blank for run in runs))
    with (
        reported(recorder, study_report, options.junit, summary=None),
        terminal.progress(len(runs), "runs") as advance,
        Pool(options.workers) as pool,
    ):
        for done, (run, got) in enumerate(pool.map(measure, runs), 1):
            recorder.add(dataclasses.replace(run.blank, reason=str(got)) if isinstance(got, JobError) else got)
            advance(done, run.name)
