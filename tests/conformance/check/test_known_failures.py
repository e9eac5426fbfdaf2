"""Known failures: an entry accepts its own fault under any seed, and no other."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.known.describing import entries_for
from rudnn_conformance._check.known.entries import Known, RunIdentity
from rudnn_conformance._check.known.file import add_known, read_known
from rudnn_conformance._check.names import look_up
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.report import Report
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.verdict import Mismatch, Verdict
from rudnn_conformance._reporting.status import Status

FEW = "--device cpu --dtypes float32 --no-gradients --layouts contiguous --features none"
WRONG = Mismatch("bound", "out", "over", hints=("The tail is lost.",))


def is_long(case):
    return case.rows > 30


def failing(where, mismatch=WRONG, otherwise=lambda case: Verdict()):
    return lambda case: Verdict("failed", mismatch) if where(case) else otherwise(case)


@pytest.fixture
def run(toy_suite):
    def run(verdict_of, path=None, **settings):
        suite_run = SuiteRun("toy", RunSettings(foreign=True, **settings), "mine.py:product")
        known, batches = read_known(path) if path else Known(), draw_batches(toy_suite, suite_run.settings)
        known.confirm(suite_run, toy_suite.case_type, lambda request: verdict_of(request.case))
        report = Report({"toy": suite_run}, batches, known=known)
        checker = Checker(lambda request: verdict_of(request.case), listed=known)
        for batch in batches:
            report.add(batch, checker.run(suite_run, batch))
        return report

    return run


@pytest.fixture
def written(run, tmp_path):
    def write(verdict_of, profile="ci"):
        report, path = run(verdict_of, profile=profile), tmp_path / "known.toml"
        shrunk = [finding.case for finding in report.failures]
        add_known(path, entries_for(RunIdentity.of(report.failures[0].suite_run), report.total().sightings, shrunk))
        return path

    return write


def test_it_holds_for_other_seeds_and_is_no_plain_pass(run, written):
    fault = failing(lambda case: case.dtype == "float16" or case.cols > 30)
    path = written(fault)
    for seed in (1, 2):
        report = run(fault, path, seed=seed)
        assert report.status is Status.PASSED, report
        assert not report.passed
        assert report.verdict().startswith("KNOWN FAILURES ONLY")
        assert {series.outcome for series in report.all_series() if not series.case} == {"failed"}


@pytest.mark.parametrize(
    "other",
    [
        Mismatch("exact", "out", "over", hints=WRONG.hints),
        Mismatch("bound", "dx", "over", hints=WRONG.hints),
        Mismatch("bound", "out", "over", "not finite", WRONG.hints),
        Mismatch("bound", "out", "over", hints=("The sign is flipped.",)),
        Mismatch("bound", "out", "over"),
        Mismatch("bound", "out", "over", hints=WRONG.hints, place="mine.py:9"),
    ],
)
def test_another_way_of_failing_among_the_same_cases_is_new(run, written, other):
    path = written(failing(is_long), "quick")
    report = run(failing(lambda case: case.rows > 1200, other, failing(is_long)), path)
    assert report.total().accepted
    assert report.status is Status.FAILED
    assert {finding.mismatch for finding in report.failures} == {other}


@pytest.mark.parametrize("listed", [is_long, lambda case: case.cols == 1, lambda case: case.cols == 37])
def test_the_same_way_of_failing_in_other_cases_is_new(run, written, listed):
    path = written(failing(listed))
    report = run(failing(lambda case: listed(case) or (case.rows < 20 and 10 < case.cols < 30)), path)
    assert report.status is Status.FAILED
    assert not any(listed(finding.case) for finding in report.failures)  # nor does it shrink into the known one


def test_an_entry_has_gone_only_if_its_own_case_passes(run, written):
    path = written(failing(is_long), "quick")
    mended = run(lambda case: Verdict(), path)
    assert mended.passed
    assert "have gone: 1" in mended.verdict()

    declined = run(lambda case: Verdict("unsupported", reason="long") if is_long(case) else Verdict(), path)
    assert "have gone" not in str(declined)
    assert "entry 1: its own case was unsupported: long" in str(declined)

    own = read_known(path).entries[0].case["rows"]
    assert run(failing(lambda case: is_long(case) and case.rows != own), path).status is Status.FAILED

    elsewhere = run(failing(is_long), path, precision="relaxed")
    assert elsewhere.status is Status.FAILED
    assert "differs from this run in its precision" in str(elsewhere)


def test_a_file_from_windows_reads_the_same_and_is_only_added_to(run, written):
    odd = Mismatch("exception", "call", 'no\x1b "é"', 'it\'s "a\\b"\x7f 🙂 at mine.py:3')
    path = written(failing(is_long, odd), "quick")
    saved = (path.read_text() + "# mine, with no end of line").replace("\n", "\r\n").encode("utf-8-sig")
    path.write_bytes(saved)
    assert run(failing(is_long, odd), path).status is Status.PASSED
    written(failing(is_long), "quick")
    assert path.read_bytes().startswith(saved)
    assert path.read_bytes().count(b"\n") == path.read_bytes().count(b"\r\n")
    assert run(failing(is_long), path).status is Status.PASSED


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "has version 2"),
        ("format = ", "format ", "is not valid TOML"),
        ("known-failures", "case", "not a file of known failures"),
        ("[[failure]]", "[failure]", "must open with [[failure]]"),
        ("reason =", "raeson =", "entry 1: the key 'raeson' is unknown"),
        ('result = "out"', "", "lacks the key 'result'"),
        ('check = "bound"', 'check = "hang"', "a hang cannot be accepted"),
        ("[failure.when]\n", "# ", "lacks the table [failure.when]"),
        ("case = '{", "case = '{{", "case is not valid JSON"),
        ('"seed"', '"sead"', "the key 'sead' is unknown"),
        ("[failure.when]", "[failure.when]\nclos = 1", "the key 'clos' is unknown"),
        ("[failure.when]", "[failure.when]\ncols = { min = 99 }", "does not meet its conditions"),
        ("[failure.when]", "[failure.when]\ncols = { least = 1 }", "takes min, max and not"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(run, tmp_path, old, new, words):
    good = """format = "rudnn-known-failures"\nversion = 1\n[[failure]]\nreason = ""\nsuite = "toy"\ndevice = "cpu"
subject = "mine.py:product"\nprecision = "strict"\ncheck = "bound"\nresult = "out"\ncase = '{"seed": 1}'
[failure.when]\nrows = 1"""
    (path := tmp_path / "known.toml").write_text(good.replace(old, new))
    with pytest.raises(CannotRunError, match=re.escape(words)):
        run(failing(is_long), path)


def test_the_example_in_the_manual_is_a_good_file(tmp_path):
    page = (Path(__file__).parents[3] / "docs/known-failures.md").read_text()
    (path := tmp_path / "known.toml").write_text(page.split("```toml")[1].split("```")[0])
    known = read_known(path)
    suite_run = SuiteRun("softmax", RunSettings(precision="relaxed", foreign=True), "mine.py:softmax")
    assert len(known.own_cases(suite_run, suite_run.load_suite().case_type)) == 1


def test_another_file_is_not_written_over(rudnn, folder):
    (folder / "notes.txt").write_text("my notes")
    assert rudnn("check --softmax torch:softmax --write-known notes.txt").exit_code == 2
    assert (folder / "notes.txt").read_text() == "my notes"
    assert "cannot be read" in rudnn("check --softmax torch:softmax --known missing.toml").output
    assert "Nothing was added" in rudnn("check --softmax torch:softmax --write-known new --time-limit 0").output
    assert not (folder / "new").exists()


def test_the_command_as_a_gate(rudnn, softmax_file, records, folder):
    fault = "if x.shape[dim] > 128: raise ValueError('too long')"
    command = f"check --softmax {softmax_file(fault)} {FEW}"
    assert rudnn(f"{command} --write-known known.toml").exit_code == 1

    result = rudnn(f"{command} --known known.toml --fail-fast -n 2 --junit junit.xml --history gate")
    assert result.exit_code == 0, result.output
    assert "PASSED" not in result.stdout
    assert re.search(r"known.toml, entry 1: softmax fails the exception check on call; cases: [1-9]", result.stdout)
    assert look_up(re.search(r"; name: (\S+)", result.stdout)[1], folder / "gate")
    junit = ElementTree.parse(folder / "junit.xml")
    assert {skip.text.split(":")[0] for skip in junit.findall(".//skipped")} >= {"known failure", "KNOWN FAILURES ONLY"}
    assert not junit.findall(".//failure") + junit.findall(".//error")
    (record,) = records("gate")
    failed = [series for series in record.series if series.outcome == "failed"]
    assert record.finished
    assert failed
    assert all(one.figures["known_failures"] and one.failures[0].message.startswith("Known failure") for one in failed)

    softmax_file(f"{fault}\nif x.shape[dim] < 9: raise ValueError('too long')")
    result = rudnn(f"{command} --known known.toml --fail-fast -n 2 --junit junit.xml --history fast")
    assert result.exit_code == 1, result.output
    assert re.search(r"^FAILED: 1 of .* in 1 way", result.stdout, re.M)
    assert "mine.py:6" in result.stdout
    assert re.search(r"\d+ cases not run: not reached", result.stdout)
    assert "not run: not reached" in (folder / "junit.xml").read_text()
    assert not records("fast")[0].finished
