"""`pytest --pyargs rudnn_conformance`: rudnn's own kernels in the quick profile, a test for each stratum and type."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache

import pytest

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import Batch
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.isolation import Isolated, Seat
from rudnn_conformance._check.job import CheckJob
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.sightings import set_aside_in
from rudnn_conformance._devices.choosing import resolve_device
from rudnn_conformance._workers.pool import Worker


@cache
def _job() -> CheckJob:
    settings = RunSettings(device=resolve_device("auto"))
    return CheckJob({suite.name: SuiteRun(suite.name, settings) for suite in _operations.select()})


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    one_worker = [pytest.mark.xdist_group("huge")] if hasattr(metafunc.config, "workerinput") else []
    tests = [pytest.param(one, id=one.name, marks=one_worker if one.stratum.huge else []) for one in _job().batches]
    metafunc.parametrize("batch", tests)


@pytest.fixture(scope="session")
def checker(pytestconfig: pytest.Config) -> Iterator[Checker]:
    xdist = getattr(pytestconfig, "workerinput", {"workerid": "gw0", "workercount": 1})
    seat = Seat(int(xdist["workerid"].removeprefix("gw")), xdist["workercount"])
    with closing(Worker()) as worker:
        yield Checker(Isolated(worker, seat=seat).judge)


def test_conforms(batch: Batch, checker: Checker) -> None:
    tally = checker.run(_job().suite_runs[batch.suite.name], batch)
    if tally.outcome == "failed":
        unshrunk = set_aside_in(tally.sightings)
        pytest.fail("\n\n".join(map(str, [*tally.findings, *unshrunk])), pytrace=False)
    if not tally.checked:
        pytest.skip(tally.why_unchecked)
