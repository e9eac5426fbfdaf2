"""The nightly profile: Hypothesis's own search, and the cases that are kept once they have failed."""

import dataclasses
import re
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st

from rudnn_conformance._check.batches import draw_batches, searches_of
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.report import Report
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.verdict import OUT_OF_TIME, Mismatch, Verdict
from rudnn_conformance.suite import Case, RunSettings, Stratum, strategies

NIGHTLY = RunSettings(profile="nightly")


@dataclass(frozen=True, kw_only=True)
class Point(Case):
    x: int = 0
    y: int = 0
    z: int = 0


def _strata(settings):
    axis = strategies.between(0, 1000)
    yield Stratum("anywhere", st.builds(Point, x=axis, y=axis, z=axis, statistical=st.booleans()), 100)


def searched(judge, settings=NIGHTLY):
    """The report of a search alone, and the cases that it sent."""
    (batch,), sent = searches_of(draw_batches(Suite("points", Point, _strata, None), settings), settings), []
    suite_run = SuiteRun("points", settings)
    report = Report({"points": suite_run}, [batch])
    report.add(batch, Checker(lambda request: sent.append(request.case) or judge(request.case)).run(suite_run, batch))
    return report, sent


def rising_to_a_peak(case):
    """Fails within one part in 30,000 of all cases."""
    ratio = 1.03 - (abs(case.x - 617) + abs(case.y - 283) + abs(case.z - 741)) / 1000
    return Verdict("failed", Mismatch("bound", "out", "over")) if ratio > 1 else Verdict(worst_ratio=ratio)


@pytest.mark.parametrize("seed", range(3))
def test_it_climbs_to_a_failure_that_it_misses_without_a_slope(seed):
    settings = dataclasses.replace(NIGHTLY, seed=seed)
    report, sent = searched(rising_to_a_peak, settings)
    (finding,) = report.failures
    assert rising_to_a_peak(finding.case).mismatch
    assert not report.missed()
    assert not any(case.statistical for case in sent)

    flat, _ = searched(lambda case: dataclasses.replace(rising_to_a_peak(case), worst_ratio=0.5), settings)
    assert flat.passed


def test_what_it_finds_is_shrunk():
    report, _ = searched(lambda case: Verdict("failed", Mismatch("bound", "out", "")) if case.y > 900 else Verdict())
    assert [str(finding.case) for finding in report.failures] == ["y=901"]


def test_the_seed_decides_the_search():
    first, again, other = (
        searched(lambda case: Verdict(worst_ratio=case.x / 2000), dataclasses.replace(NIGHTLY, seed=seed))[1]
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_search_that_runs_out_of_time_is_no_pass():
    report, _ = searched(lambda case: Verdict("not_run", reason=OUT_OF_TIME) if case.x else Verdict())
    assert report.verdict().startswith("INCOMPLETE")


def test_an_error_of_the_suite_is_raised_at_once_and_not_shrunk():
    calls = []
    with pytest.raises(ZeroDivisionError):
        searched(lambda case: calls.append(case) or 1 / 0)
    assert len(calls) == 1


def test_only_the_nightly_profile_searches(toy_suite):
    strata = {
        profile: run_suite(toy_suite, RunSettings(profile=profile)).total().strata for profile in ("ci", "nightly")
    }
    assert "search" not in strata["ci"]
    assert strata["nightly"]["search"] > 100


SOURCE = """
import os
from dataclasses import dataclass
from rudnn_conformance.suite import Case, Operation, Stratum, strategies
from rudnn_reference import Ball

@dataclass(frozen=True, kw_only=True)
class CopyCase(Case):
    width: int = 1

def strata(settings):
    widest = 500 if settings.profile == "nightly" else 20
    yield Stratum("any", strategies.cases(CopyCase, settings, width=strategies.between(1, widest)), 2)

def check_case(case, trial):
    trial.check_call(trial.place("x", trial.values.normal("x", (case.width,))))

COPY = Operation("copy", CopyCase, strata, check_case, model=lambda x, precision: Ball.exact(x))

def copy(x):
    with open("widths", "a") as log:
        print(len(x), file=log)
    return x + (len(x) > 300 and not os.path.exists("mended"))
"""


def test_a_case_that_failed_at_night_is_tried_first_from_then_on(rudnn, folder, records):
    (folder / "mine.py").write_text(SOURCE)
    command = "check --device cpu --operation mine.py:COPY --subject mine.py:copy --dtypes float32"
    assert rudnn(command).exit_code == 0
    assert rudnn(f"{command} --profile nightly").exit_code == 1
    assert "case: width=301\n" in rudnn(command).stdout
    assert rudnn(f"{command} --history other").exit_code == 0
    (entry,) = (path for path in (folder / ".rudnn/history/examples").glob("*/*") if b"rudnn-case" in path.read_bytes())
    assert rudnn(f"replay {entry}").exit_code == 1

    (folder / "mended").touch()
    for _ in range(2):
        (folder / "widths").unlink()
        assert "PASSED: 3 cases" in rudnn(command).stdout
        assert (folder / "widths").read_text().split()[0] == "301"
    assert {path.name for path in folder.iterdir()} - {"__pycache__"} == {
        ".rudnn",
        "other",
        "mine.py",
        "mended",
        "widths",
    }

    entry.write_text(entry.read_text().replace("width", "length"))
    assert re.search(r"warning: a case of copy in .* is left out: .*'length'", rudnn(command).stdout)
    assert entry.exists()
