"""The suites as pytest tests, one for each stratum and type. `rudnn check` runs this, as does
`pytest --pyargs rudnn_conformance`, which checks rudnn's own kernels in the quick profile.
"""

import pickle
from collections.abc import Iterator
from contextlib import closing
from functools import cache

import pytest

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import Batch
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.isolation import Isolated
from rudnn_conformance._check.job import Job
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.session import RESULT, job_of
from rudnn_conformance._devices.choosing import resolve_device


@cache
def _default_job() -> Job:
    settings = RunSettings(device=resolve_device("auto"))
    return Job({suite.name: SuiteRun(suite.name, settings) for suite in _operations.select()})


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    job = job_of(metafunc.config) or _default_job()
    one_worker = [pytest.mark.xdist_group("huge")] if hasattr(metafunc.config, "workerinput") else []
    tests = [
        pytest.param(batch, id=batch.name, marks=one_worker if batch.stratum.huge else []) for batch in job.batches
    ]
    metafunc.parametrize("batch", tests)


@pytest.fixture(scope="session")
def job(pytestconfig: pytest.Config) -> Job:
    return job_of(pytestconfig) or _default_job()


@pytest.fixture(scope="session")
def checker(job: Job, pytestconfig: pytest.Config) -> Iterator[Checker]:
    worker = getattr(pytestconfig, "workerinput", {"workerid": "gw0", "workercount": 1})
    with closing(Isolated(job.timeout, int(worker["workerid"].removeprefix("gw")), worker["workercount"])) as isolated:
        yield Checker(isolated.judge, job.deadline)


def test_conforms(batch: Batch, job: Job, checker: Checker, request: pytest.FixtureRequest) -> None:
    tally = checker.run(job.suite_runs[batch.suite.name], batch)
    if job_of(request.config):
        request.node.user_properties.append((RESULT, pickle.dumps((batch.series, batch.name, tally))))
    if tally.findings:
        pytest.fail("\n\n".join(map(str, tally.findings)), pytrace=False)
    if not tally.checked:
        pytest.skip(tally.why_unchecked)
