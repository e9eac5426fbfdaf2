"""The suites as pytest tests, one for each stratum and type. `rudnn check` runs this, as does
`pytest --pyargs rudnn_conformance`, which checks rudnn's own kernels in the quick profile.
"""

import pickle
from collections.abc import Iterator
from contextlib import closing
from functools import cache

import pytest

from rudnn_conformance import _suites
from rudnn_conformance._engine.batches import Batch
from rudnn_conformance._engine.candidate import Candidate
from rudnn_conformance._engine.checker import Checker
from rudnn_conformance._engine.devices import resolve_device
from rudnn_conformance._engine.isolation import Isolated
from rudnn_conformance._engine.job import Job
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._engine.session import RESULT, job_of


@cache
def _default_job() -> Job:
    scope = Scope(device=resolve_device("auto"))
    return Job({suite.name: Candidate(suite.name, scope) for suite in _suites.select()})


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
    tally = checker.run(job.candidates[batch.suite.name], batch)
    if job_of(request.config):
        request.node.user_properties.append((RESULT, pickle.dumps((batch.series, batch.name, tally))))
    if tally.findings:
        pytest.fail("\n\n".join(map(str, tally.findings)), pytrace=False)
    if not tally.checked:
        pytest.skip(tally.why_unchecked)
