"""Drive pytest over the shipped suites, shut off from the user's own pytest settings, plugins and conftest.py."""

import io
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from rudnn_conformance._engine.batches import SeriesKey
from rudnn_conformance._engine.errors import CannotRunError
from rudnn_conformance._engine.job import Job
from rudnn_conformance._engine.tally import Tally

RESULT = "rudnn_result"  # the property of a test report that carries a batch's tally from its worker
_JOB = pytest.StashKey[Job]()
_TESTS = Path(__file__).parents[1] / "test_conformance.py"


def job_of(config: pytest.Config) -> Job | None:
    """The job that `rudnn check` gave this process; None under a user's own pytest."""
    if _JOB not in config.stash and (packed := getattr(config, "workerinput", {}).get("rudnn_job")):
        config.stash[_JOB] = pickle.loads(packed)
    return config.stash.get(_JOB, None)


def run_pytest(job: Job, on_batch: Callable[[SeriesKey, Tally], None], junit: Path | None) -> None:
    """Raises KeyboardInterrupt if the run was interrupted, and CannotRunError if the suites themselves broke."""
    arguments = [str(_TESTS), "-c", os.devnull, f"--rootdir={_TESTS.parents[1]}", f"--confcutdir={_TESTS.parent}"]
    arguments += ["--noconftest", "--import-mode=importlib", "--assert=plain", "--capture=no", "--tb=short", "-q"]
    arguments += ["-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "xdist.plugin"]
    if job.workers > 1:
        arguments += [f"--numprocesses={job.workers}", "--dist=loadgroup"]
    if junit:
        arguments += [f"--junitxml={junit}", "-o", "junit_suite_name=rudnn"]
    plugin, output = _Plugin(job, on_batch), io.StringIO()
    with tempfile.TemporaryDirectory(prefix="rudnn-") as scratch:
        environment = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with mock.patch.dict(os.environ, environment, HYPOTHESIS_STORAGE_DIRECTORY=scratch), redirect_stdout(output):
            status = pytest.main([*arguments, f"--basetemp={scratch}/pytest"], plugins=[plugin])
    if plugin.interrupted:
        raise KeyboardInterrupt
    if plugin.errors:
        raise CannotRunError(f"{len(plugin.errors)} batches could not be judged. The first:\n{plugin.errors[0]}")
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise CannotRunError(f"pytest could not run the suites:\n{output.getvalue()}")


class _Plugin:
    def __init__(self, job: Job, on_batch: Callable[[SeriesKey, Tally], None]) -> None:
        self._job, self._on_batch = job, on_batch
        self.errors: list[str] = []
        self.interrupted = False

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[_JOB] = self._job

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["rudnn_job"] = pickle.dumps(self._job)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        packed: Any = dict(report.user_properties).get(RESULT)
        report.user_properties = []  # keeps the tally out of the JUnit file
        if packed and report.when == "call":
            self._on_batch(*pickle.loads(packed))
        elif report.failed:
            self.errors.append(f"{report.nodeid}\n{report.longreprtext}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(report.longreprtext)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = not self.errors
