"""Drive pytest over the shipped suites: the job goes out to the workers, and each batch's tally comes back."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from rudnn_conformance._check.batches import SeriesKey
from rudnn_conformance._check.job import Job
from rudnn_conformance._check.tally import Tally
from rudnn_conformance._performance.isolated_pytest import isolated_pytest

OnBatch = Callable[[SeriesKey, str, Tally], None]  # a batch's series, name and tally

RESULT = "rudnn_result"  # the property of a test report that carries a batch's tally from its worker
_JOB = pytest.StashKey[Job]()
_TESTS = Path(__file__).parents[1] / "test_conformance.py"


def job_of(config: pytest.Config) -> Job | None:
    """The job that `rudnn check` gave this process; None under a user's own pytest."""
    if _JOB not in config.stash and (packed := getattr(config, "workerinput", {}).get("rudnn_job")):
        config.stash[_JOB] = pickle.loads(packed)
    return config.stash.get(_JOB, None)


def run_pytest(job: Job, on_batch: OnBatch) -> list[str]:
    """Returns the tracebacks of batches on which a suite's own code broke, and which so have no tally."""
    workers = [f"--numprocesses={job.workers}", "--dist=loadgroup"] if job.workers > 1 else []
    plugin = _Plugin(job, on_batch)
    isolated_pytest(_TESTS, ["-p", "xdist.plugin", *workers], plugin, junit=None)
    return plugin.errors


class _Plugin:
    def __init__(self, job: Job, on_batch: OnBatch) -> None:
        self._job, self._on_batch = job, on_batch
        self.errors: list[str] = []

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[_JOB] = self._job

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["rudnn_job"] = pickle.dumps(self._job)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        packed: Any = dict(report.user_properties).get(RESULT)
        if packed and report.when == "call":
            self._on_batch(*pickle.loads(packed))
        elif report.failed:
            self.errors.append(f"{report.nodeid}\n{report.longreprtext}")
