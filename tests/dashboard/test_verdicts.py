"""No page is green over a problem, and each puts it first."""

import re
from dataclasses import replace
from html import unescape
from urllib.parse import parse_qsl, urlparse

import pytest

from dashboard_tools.generated import commit_of, tail_failure, timing, write_run
from rudnn_conformance.history import Accuracy, Resources, Series

PASSED = Series("attention", "gpu", "passed", dtype="float16", cases=40)
FAILED = replace(PASSED, outcome="failed", failures=(tail_failure(),))
OTHER = replace(PASSED, suite="linear")


def follow_first_link(visit, folder, app):
    link = urlparse(unescape(re.search(r"href='([^']*)'", app.html)[1]))
    page = link.path.removeprefix("./") or "overview"
    return page, visit(folder, page, **dict(parse_qsl(link.query, keep_blank_values=True)))


def test_good_news_is_green_and_says_what_its_evidence_shows(tmp_path, visit):
    for number in range(2):
        write_run(tmp_path, number, [replace(PASSED, evidence="interpreter")])
    app = visit(tmp_path, "overview")
    assert (len(app.success), len(app.error), len(app.warning)) == (1, 0, 0)
    assert "Nothing has run on a GPU" in app.info[0].value
    assert "logic and rounding, and no speed" in app.caption[0].value
    assert visit(tmp_path, "compare").success
    assert visit(tmp_path, "failures").success


def test_neither_a_narrower_run_nor_many_machines_hide_a_failure(tmp_path, visit):
    write_run(tmp_path, 0, [FAILED, OTHER], hardware="First GPU")
    write_run(tmp_path, 1, [OTHER], hardware="First GPU", selection=("linear",))
    for number in range(7):
        write_run(tmp_path, 1, [PASSED, OTHER], hardware=f"GPU {number}", late=0.1)
    app = visit(tmp_path, "overview")
    assert ("1 failure stands" in app.error[0].value, len(app.success), len(app.info)) == (True, 0, 0)
    assert re.findall(r'class="card (\w+)"', app.html) == ["failed"] + ["passed"] * 7
    page, linked = follow_first_link(visit, tmp_path, app)
    assert (page, "First GPU" in linked.selectbox("failure").value, len(linked.warning)) == ("failures", True, 0)
    assert not visit(tmp_path, "compare").success


@pytest.mark.parametrize(
    ("page", "figure", "good", "bad"),
    [
        ("resources", "resources", Resources(255, 0, 0), Resources(255, 48, 0)),
        ("accuracy", "accuracy", Accuracy(0.2, 1e-3), Accuracy(0.4, 1e-3)),
        ("throughput", "timing", timing(1), timing(1.15)),
    ],
)
def test_an_old_regression_stands_first_and_is_marked_on_its_chart(tmp_path, visit, page, figure, good, bad):
    for number in range(12):
        values = {"a steady one": good, "the one": bad if number >= 6 else good}
        write_run(tmp_path, number, [replace(PASSED, case=case, **{figure: value}) for case, value in values.items()])
    commits = f"{commit_of(5)[:8]}..{commit_of(6)[:8]}"
    app = visit(tmp_path, "overview")
    assert ("1 regression stands" in app.error[0].value, commits in app.html) == (True, True)
    name, linked = follow_first_link(visit, tmp_path, app)
    assert (name, len(linked.warning)) == (page, 0)
    for opened in (linked, visit(tmp_path, page)):
        assert (opened.selectbox("case").value, commits in opened.html) == ("the one", True)
        assert sum(commits in spec for spec in opened.specs) == 1


def test_another_branch_s_failure_is_named_and_not_main_s(tmp_path, visit):
    write_run(tmp_path, 0, [PASSED])
    write_run(tmp_path, 1, [FAILED], branch="feature")
    app = visit(tmp_path, "overview")
    assert (len(app.success), len(app.error), "has 1 problem of its own" in app.html) == (0, 0, True)
    assert follow_first_link(visit, tmp_path, app)[1].error
    assert not visit(tmp_path, "failures").success


@pytest.mark.parametrize("trouble", ["damaged", "cut short", "no bench"])
def test_an_incomplete_picture_is_not_green(tmp_path, visit, trouble):
    write_run(tmp_path, 0, [PASSED, OTHER], "bench" if trouble == "no bench" else "check")
    if trouble == "cut short":
        write_run(tmp_path, 1, [PASSED, replace(OTHER, outcome="not_run")], finished="")
    else:
        write_run(tmp_path, 1, [PASSED, OTHER])
    if trouble == "damaged":
        write_run(tmp_path, 2, [PASSED]).write_text("{")
    app = visit(tmp_path, "overview")
    assert ("not whole" in app.warning[-1].value, len(app.success)) == (True, 0)
    assert not visit(tmp_path, "compare").success


def test_compare_passes_over_a_base_that_was_cut_short(tmp_path, visit):
    series = replace(PASSED, case="normal", accuracy=Accuracy(0.2, 1e-3))
    write_run(tmp_path, 0, [series])
    write_run(tmp_path, 1, [replace(series, outcome="not_run", accuracy=None)], finished="")
    write_run(tmp_path, 2, [replace(series, accuracy=Accuracy(0.2, 1e-2))])
    app = visit(tmp_path, "compare")
    assert "1 regression" in app.error[0].value
    assert app.table_with("base RMS error")[["base RMS error", "head RMS error"]].to_numpy().tolist() == [[1e-3, 1e-2]]
    assert app.selectbox("head").options[0].startswith(f"2025-01-01 12:00 · {commit_of(2)[:8]}")


def test_compare_is_not_green_while_a_failure_stands_and_takes_any_two_runs(tmp_path, visit):
    for number, (series, hardware) in enumerate([(PASSED, "B"), (FAILED, "A"), (FAILED, "A")]):
        write_run(tmp_path, number, [series], run_id=f"run{number}", hardware=hardware)
    assert (
        "No regression, but 1 series still fails" in visit(tmp_path, "compare", base="run1", head="run2").error[0].value
    )
    app = visit(tmp_path, "compare", base="run0", head="run2")
    assert "without a verdict" in app.warning[0].value
    assert app.table_with("base outcome").iloc[0][["base outcome", "head outcome"]].tolist() == ["passed", "failed"]


def test_one_failure_is_listed_once_and_two_are_told_apart(tmp_path, visit):
    other = replace(tail_failure(), case="queries=1", replay="rudnn replay other")
    both = [replace(FAILED, failures=(tail_failure(), other)), replace(FAILED, dtype="bfloat16")]
    write_run(tmp_path, 0, both)
    write_run(tmp_path, 0, both, late=0.5, seed=1)
    write_run(tmp_path, 1, [PASSED], seed=2, selection=("attention",))
    app = visit(tmp_path, "failures")
    assert sorted(name.split(" · ")[0] for name in app.selectbox("failure").options) == sorted(
        [tail_failure().name, other.name]
    )
    assert "Passed again" not in app.text[0].value
