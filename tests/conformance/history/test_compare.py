"""`rudnn compare`, from the command line."""

import random
import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from dashboard_tools.generated import commit_of, tail_failure, timing, write_run
from rudnn_conformance.history import Accuracy, Failure, Peer, Resources, Series

PASSED = Series("attention", "gpu", "passed", dtype="float16")
FAILED = replace(PASSED, outcome="failed", failures=(tail_failure(),))
KNOWN = replace(FAILED, failures=(Failure("bound", "Known failure (tails): out is wrong"),))
OTHER = replace(PASSED, suite="linear")
HOSTILE = "a|b `c` <img src=x> [d](http://e) **f** @g\n# [red]h\x1b[2J"


def timed(seconds, peer=None, evidence="gpu"):
    peers = {"flash": Peer(timing(peer)), "cudnn": Peer(refusal="no")} if peer else {}
    return Series("attention", evidence, "passed", case="dense", timing=timing(seconds), peers=peers)


def accurate(share, rms):
    return replace(PASSED, case="normal", accuracy=Accuracy(share, rms))


def counted(cases, unsupported):
    return replace(PASSED, cases=cases, figures={"unsupported": unsupported})


def spilling(count):
    return Series("attention", "compiled", "passed", target="sm_90", resources=Resources(255, count, 0))


def write_timings(folder, times, peer=None):
    draw = random.Random(0)
    for number, seconds in enumerate(times):
        write_run(folder, number, [timed(seconds * draw.gauss(1, 0.01), peer)], "bench")


@pytest.mark.parametrize(
    ("before", "after", "status", "words"),
    [
        ([PASSED], [PASSED], 0, "No regression"),
        ([PASSED], [FAILED], 1, "new failure"),
        ([OTHER], [OTHER, FAILED], 1, "rudnn replay generated"),
        ([FAILED], [FAILED], 1, "still failing"),
        ([FAILED], [PASSED], 0, "fixed"),
        ([PASSED, replace(PASSED, dtype="float32"), OTHER], [OTHER], 1, "the whole suite"),
        ([FAILED, OTHER], [OTHER], 1, "vanished"),
        ([PASSED], [], 1, "vanished"),
        ([PASSED], [replace(PASSED, outcome="not_run", reason="out of time")], 1, "out of time"),
        ([PASSED], [replace(PASSED, outcome="unsupported")], 1, "unsupported"),
        ([replace(PASSED, worst_share=0.1)], [replace(PASSED, worst_share=0.9)], 0, "No regression"),
        ([accurate(0.2, 1e-3)], [accurate(0.25, 1.1e-3)], 0, "No regression"),
        ([accurate(0.2, 1e-3)], [accurate(0.2, 2e-3)], 1, "less accurate"),
        ([accurate(0.2, 1e-3)], [accurate(0.8, 1e-3)], 1, "error / bound"),
        ([accurate(0.0, 0.0)], [accurate(0.001, 1e-7)], 1, "less accurate"),
        ([accurate(0.2, 1e-3)], [accurate(0.2, 5e-4)], 0, "more accurate"),
        ([spilling(0)], [spilling(16)], 1, "new spills"),
        ([spilling(16)], [spilling(0)], 0, "fewer spills"),
        ([timed(1)], [timed(1.2)], 0, "only steps over 25% are flagged"),
        ([timed(1)], [timed(1.3)], 1, "slower"),
        ([timed(1)], [timed(0.5)], 0, "faster"),
        ([timed(1)], [timed(1.3, peer=2)], 1, "time +30%"),
        ([timed(1, peer=1)], [timed(2, peer=2)], 0, "No regression"),
        ([timed(1, peer=1)], [timed(1, peer=0.5)], 0, "No regression"),
        ([timed(1, peer=1)], [timed(1.5, peer=0.5)], 1, "slower"),
        ([counted(90, 0)], [counted(60, 30)], 1, "fewer cases"),
        ([counted(90, 0)], [counted(90, 45)], 1, "unsupported cases"),
        ([counted(90, 0)], [counted(60, 0)], 1, "fewer cases"),
        ([counted(90, 30)], [counted(88, 31)], 0, "No regression"),
        ([PASSED], [KNOWN], 1, "new failure"),
        ([OTHER], [OTHER, KNOWN], 0, "1 series still fails"),
        ([KNOWN], [KNOWN], 0, "1 series still fails"),
        ([KNOWN], [FAILED], 1, "new failure"),
        ([timed(1, evidence="interpreter")], [timed(9, evidence="interpreter")], 0, "are not judged"),
    ],
)
def test_what_counts_as_a_regression(tmp_path, compare, before, after, status, words):
    write_run(tmp_path, 0, before)
    write_run(tmp_path, 1, after)
    for result in (compare(), compare("--markdown")):
        assert result.exit_code == status, result.output
        assert words.lower() in result.stdout.lower()


@pytest.mark.parametrize(("earlier", "status"), [(19, 0), (20, 1)])
def test_twenty_earlier_commits_make_the_gate_sharp(tmp_path, compare, earlier, status):
    write_timings(tmp_path, [1] * earlier + [1.15], peer=2)
    result = compare()
    assert result.exit_code == status
    assert ("Fewer than 20 earlier commits" in result.stdout) == (earlier < 20)


def test_change_points_name_the_commits_around_the_step(tmp_path, compare):
    write_timings(tmp_path, [1.2] * 15 + [1] * 15)
    result = compare()
    assert result.exit_code == 0
    assert f"{commit_of(14)[:8]}..{commit_of(15)[:8]}" in result.stdout
    assert "1 change point " in result.stdout


def test_a_branch_is_not_blamed_for_a_step_already_on_its_base(tmp_path, compare):
    write_timings(tmp_path, [1] * 25 + [1.4])
    write_run(tmp_path, 26, [timed(1.4)], "bench", branch="feature")
    assert compare("main", "feature").exit_code == 0
    assert compare(commit_of(24), "feature").exit_code == 1


@pytest.mark.parametrize("unlike", [{"hardware": "Other GPU"}, {"command": "bench"}])
def test_runs_with_no_series_in_common_get_no_verdict(tmp_path, compare, unlike):
    first, second = write_run(tmp_path, 0, [PASSED]), write_run(tmp_path, 1, [PASSED], **unlike)
    refused = compare(first, second)
    assert (refused.exit_code, "no series in common" in refused.stderr) == (2, True)
    allowed = compare("--partial")
    assert (allowed.exit_code, "Nothing to compare with" in allowed.stdout) == (0, True)


def test_a_failure_counts_when_there_is_nothing_to_compare_with(tmp_path, compare):
    write_run(tmp_path, 0, [FAILED, OTHER])
    for result in (compare(), compare("--markdown"), compare("nowhere", "--allow-no-base"), compare("main")):
        assert (result.exit_code, "new failure" in result.stdout) == (1, True)


def test_a_folder_without_a_slash_is_told_to_have_one(tmp_path, compare, monkeypatch):
    record = write_run(tmp_path, 0, [PASSED])
    monkeypatch.chdir(tmp_path.parent)
    assert f"write {tmp_path.name}/" in compare(tmp_path.name, record).stderr


def test_a_run_that_was_cut_short_is_no_base(tmp_path, compare):
    write_run(tmp_path, 0, [PASSED, OTHER])
    write_run(tmp_path, 1, [OTHER], finished="")
    write_run(tmp_path, 2, [OTHER])
    assert compare().exit_code == 1


def test_runs_are_named_by_file_folder_id_branch_or_commit(tmp_path, tmp_path_factory, compare):
    good = write_run(tmp_path, 0, [PASSED], run_id="feedbeef0000")
    bad = write_run(tmp_path_factory.mktemp("elsewhere"), 1, [FAILED], branch="feature")
    for base in (good, "feedbeef0000", "feedb", "main", commit_of(0), commit_of(0)[:7]):
        assert compare(base, bad).exit_code == compare(base, bad.parent).exit_code == 1
    assert compare(bad, good).exit_code == compare(good, good).exit_code == 0


def test_an_edited_copy_can_be_compared_with_its_original(tmp_path, compare):
    original = write_run(tmp_path, 0, [PASSED])
    (copy := tmp_path / "copy.json").write_text(original.read_text().replace("passed", "failed"))
    assert (compare(original, copy).exit_code, compare(copy, original).exit_code) == (1, 0)


def test_git_revisions_cover_every_command_and_prefer_clean_runs(tmp_path, compare, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["commit", "--allow-empty", "-m1"], ["commit", "--allow-empty", "-m2"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    old, new = subprocess.check_output([*git, "rev-parse", "HEAD~1", "HEAD"], text=True).split()
    write_run(tmp_path, 0, [PASSED], commit=old)
    write_run(tmp_path, 1, [timed(1)], "bench", commit=old)
    write_run(tmp_path, 2, [FAILED], commit=old, dirty=True)
    write_run(tmp_path, 3, [FAILED], commit=new)
    write_run(tmp_path, 4, [timed(2)], "bench", commit=new)
    for result in (compare("HEAD~1", "HEAD"), compare("HEAD~1")):
        assert result.exit_code == 1
        assert "new failure" in result.stdout
        assert "slower" in result.stdout


def test_what_cannot_be_compared_exits_2_with_the_cause(tmp_path, compare):
    assert (compare().exit_code, "rudnn check" in compare().stderr) == (2, True)
    good = write_run(tmp_path, 0, [PASSED])
    (bad := tmp_path / "bad.json").write_text("{")
    for arguments, cause in (
        ((good, bad), "bad.json is damaged"),
        (("nowhere", good), "'nowhere' is not"),
        ((good, "x"), "'x'"),
    ):
        result = compare(*arguments)
        assert (result.exit_code, cause in result.stderr) == (2, True)
    allowed = compare("nowhere", good, "--allow-no-base")
    assert (allowed.exit_code, "bad.json is damaged" in allowed.stderr) == (0, True)
    assert compare(good, "nowhere", "--allow-no-base").exit_code == 2


def test_text_from_records_stays_text(tmp_path, compare):
    series = replace(PASSED, case=HOSTILE)
    failure = Failure("bound", HOSTILE, replay=HOSTILE)
    write_run(tmp_path, 0, [series], hardware=HOSTILE)
    write_run(
        tmp_path, 1, [replace(series, outcome="failed", failures=(failure,))], hardware=HOSTILE, commit_subject=HOSTILE
    )
    terminal = compare().stdout
    assert "[red]h" in terminal
    assert "\x1b" not in terminal

    tokens = MarkdownIt("commonmark").enable("table").parse(compare("--markdown").stdout)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert not any("@g" in child.content for child in inline if child.type == "text")
    assert sum(HOSTILE.partition("\n")[0] in child.content for child in inline) == 5
    assert [token.type for token in tokens].count("td_open") == 7
