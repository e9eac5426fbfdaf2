"""Which cases run first, when a run stops, and what is sent in place of a refused case."""

import math

from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches, drawn_cases
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.job import CheckJob
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.sizes import cost_of
from rudnn_conformance._reporting.status import Status

FOREIGN = RunSettings(foreign=True)


def test_fail_fast_stops_at_the_first_failure_and_shrinks_it(toy_suite):
    report = run_suite(toy_suite, FOREIGN, lambda x, y: x * y * (1 + (x.shape[1] > 6)), fail_fast=True)
    (finding,) = report.failures
    assert (finding.case.rows, finding.case.cols) == (1, 7)
    assert report.status is Status.FAILED
    assert report.total().outcomes["failed"] == 1
    assert report.missed() == len(drawn_cases(toy_suite, FOREIGN)) - report.total().checked > 0


def test_the_same_cases_run_cheapest_first_with_the_suites_together():
    job = CheckJob({name: SuiteRun(name, RunSettings()) for name in ("softmax", "linear")})
    for name, suite_run in job.suite_runs.items():
        batches = [batch for batch in job.batches if batch.suite.name == name]
        drawn = draw_batches(suite_run.load_suite(), suite_run.settings)
        assert {one.name: (one.draws, one.first_number) for one in batches} == {
            one.name: (one.draws, one.first_number) for one in drawn
        }
        costs = [sum(cost_of(draw.case) for draw in batch.draws) for batch in batches]
        assert 10 * sum(costs[: len(costs) // 2]) < sum(costs[len(costs) // 2 :])
    assert {batch.suite.name for batch in job.batches[:2]} == {*job.suite_runs}


def test_a_long_profile_is_not_drawn_once_time_is_up(toy_suite):
    late = draw_batches(toy_suite, RunSettings(profile="nightly"), deadline=-math.inf)
    assert sum(batch.size for batch in late) == len(drawn_cases(toy_suite, RunSettings()))


def test_the_time_limit_ends_a_function_that_never_loads(rudnn, folder):
    (folder / "slow.py").write_text("import time\ntime.sleep(1000)\n")
    result = rudnn("check --softmax slow.py:softmax --device cpu --dtypes float32 --time-limit 2")
    assert result.exit_code == 2
    assert "not run: the time limit was reached" in result.stdout


def test_a_refused_case_is_replaced_and_still_counted(toy_suite):
    def even_only(x, y):
        sent.append(x.shape)
        if x.shape[1] % 2:
            raise NotImplementedError("odd")
        return x * y

    sent, drawn = [], drawn_cases(toy_suite, FOREIGN)
    refused = sum(case.cols % 2 for case in drawn)
    report = run_suite(toy_suite, FOREIGN, even_only)
    assert report.passed
    assert not report.missed()
    assert len(drawn) - refused // 2 < report.total().checked <= len(drawn)
    assert report.total().outcomes["unsupported"] >= refused
    assert report.planned == report.total().outcomes.total()  # what the progress counts up to
    first, sent = sent, []
    run_suite(toy_suite, FOREIGN, even_only)
    assert sent == first


def test_replacements_are_bounded(toy_suite):
    def refuses(x, y):
        raise NotImplementedError

    report, drawn = run_suite(toy_suite, FOREIGN, refuses), len(drawn_cases(toy_suite, FOREIGN))
    assert drawn < report.total().outcomes["unsupported"] <= 4 * drawn
    assert report.verdict().startswith("NOTHING CHECKED")
