"""What the state of a series is, and which commit a change is put down to."""

import random
import subprocess
from dataclasses import replace

import pytest

from dashboard_tools.generated import commit_of, timing, write_run
from rudnn_conformance.history import FAILED_BEFORE, Accuracy, Peer, Recorder, Series, figure, start_run
from rudnn_conformance.history.analysis import load_history, revisions_of, state_of

PASSED = Series("attention", "gpu", "passed", dtype="float16", cases=40)
FAILED = replace(PASSED, outcome="failed")


def state_in(folder, branch="main"):
    history = load_history([folder])
    return state_of(history, revisions_of(history).tip_of(branch), branch)


def blamed(changes):
    numbers = {commit_of(number): number for number in range(50)}
    return [(change.kind, numbers[change.first_after.clean_commit]) for change in changes]


def erring(rms, share=0.2):
    return [replace(PASSED, case="normal", accuracy=Accuracy(share, rms))]


def write_times(folder, ours, *peers, machine=lambda number: 1, commits=30):
    """`ours` and each peer give a factor for each commit."""
    draw = random.Random(0)

    def timed(factor, number):
        return timing(1e-3 * factor(number) * machine(number) * draw.gauss(1, 0.01))

    for number in range(commits):
        others = {f"peer {index}": Peer(timed(peer, number)) for index, peer in enumerate(peers)}
        write_run(folder, number, [replace(PASSED, case="dense", timing=timed(ours, number), peers=others)], "bench")


def step(at, factor):
    return lambda number: factor if number >= at else 1


FLAT = step(0, 1)


@pytest.mark.parametrize(
    ("later", "result", "clears"),
    [
        ({}, PASSED, True),
        ({"selection": ("attention",)}, PASSED, True),
        ({"profile": "nightly"}, PASSED, True),
        ({"selection": ("linear",)}, replace(PASSED, suite="linear"), False),
        ({"selection": ("features=('causal',)",)}, PASSED, False),
        ({"selection": ("--precision relaxed",)}, PASSED, False),
        ({"seed": 1}, PASSED, False),
        ({"profile": "quick"}, PASSED, False),
        ({"hardware": "Other GPU"}, PASSED, False),
        ({"generator": 2}, PASSED, False),
        ({"branch": "feature"}, PASSED, False),
        ({"commit": commit_of(0)}, PASSED, False),
        ({}, replace(PASSED, figures={"unsupported": 3}), False),
        ({}, replace(PASSED, outcome="unsupported"), False),
        ({"finished": ""}, replace(PASSED, outcome="not_run"), False),
    ],
)
def test_a_failure_stands_until_its_own_cases_pass(tmp_path, later, result, clears):
    write_run(tmp_path, 0, [FAILED], profile="ci", seed=0)
    write_run(tmp_path, 1, [result], **{"profile": "ci", "seed": 0, **later})
    state = state_in(tmp_path)
    assert (state.results["outcome"] == "failed").any() != clears
    assert ("Passed again" in str(state.last_failures[0])) == clears


def test_a_nightly_failure_is_cleared_by_a_run_that_tried_the_saved_cases(tmp_path):
    write_run(tmp_path, 0, [FAILED], profile="nightly", seed=1)
    write_run(tmp_path, 1, [replace(PASSED, strata={FAILED_BEFORE: 1})], profile="nightly", seed=2)
    assert state_in(tmp_path).failures == []


def test_reruns_of_old_commits_blame_nobody(tmp_path):
    for number in range(8):
        write_run(tmp_path, number, erring(2e-3 if number >= 4 else 1e-3))
    for number in (1, 2):
        write_run(tmp_path, number, erring(1e-3), late=4.5)
    write_run(tmp_path, 3, erring(1e-3), late=9)
    state = state_in(tmp_path)
    assert blamed(state.steps) == blamed(state.regressions) == [("less accurate", 4)]


def test_commits_are_ordered_as_git_has_them_whenever_they_were_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2025-01-01T00:00:00Z")  # as after a rebase
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], *(["commit", "--allow-empty", f"-m{number}"] for number in range(3))):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commits = subprocess.check_output([*git, "rev-list", "--reverse", "HEAD"], text=True).split()
    for index in (2, 0, 1):
        monkeypatch.setenv("RUDNN_COMMIT", commits[index])
        Recorder(tmp_path, start_run("check")).finish()
    assert [revision.clean_commit for revision in revisions_of(load_history([tmp_path])).all] == commits


def test_a_branch_s_step_is_its_own(tmp_path):
    for number in range(9):
        apart = number in (3, 4, 8)
        write_run(tmp_path, number, erring(2e-3 if apart else 1e-3), branch="feature" if apart else "main")
    assert state_in(tmp_path).steps == []
    assert blamed(state_in(tmp_path, "feature").steps) == [("less accurate", 3)]


def test_an_experiment_that_was_never_committed_sets_no_baseline(tmp_path):
    write_run(tmp_path, 0, erring(1e-3))
    write_run(tmp_path, 0, erring(1e-4), late=0.5, dirty=True)
    write_run(tmp_path, 1, erring(1e-3))
    assert state_in(tmp_path).regressions == []


def test_uncommitted_work_that_failed_is_not_hidden_by_another_command(tmp_path):
    for late, (command, series, dirty) in enumerate(
        [
            ("check", PASSED, False),
            ("bench", PASSED, False),
            ("bench", PASSED, True),
            ("check", FAILED, True),
            ("bench", PASSED, True),
        ]
    ):
        write_run(tmp_path, 0, [series], command, late, dirty=dirty)
    assert len(state_in(tmp_path).failures) == 1


def test_a_run_under_other_conditions_hides_no_lost_accuracy(tmp_path):
    for number, selection in enumerate([(), (), ("gradients=False",)]):
        write_run(tmp_path, number, erring(2e-3 if number else 1e-3), selection=selection)
    assert blamed(state_in(tmp_path).regressions) == [("less accurate", 1)]


def test_a_new_generator_is_no_step_and_mends_nothing(tmp_path):
    for number, (rms, generator) in enumerate([(1, 1), (1, 1), (2, 1), (2, 1), (0.9, 2), (0.9, 2)]):
        write_run(tmp_path, number, erring(rms * 1e-3), generator=generator)
    state = state_in(tmp_path)
    assert blamed(state.steps) == blamed(state.regressions) == [("less accurate", 2)]


def test_another_precision_class_is_no_step(tmp_path):
    for number in range(4):
        write_run(
            tmp_path,
            number,
            erring(1e-3, 0.1 if number % 2 else 0.8),
            selection=("--precision relaxed",) * (number % 2),
        )
    assert state_in(tmp_path).steps == []


@pytest.mark.parametrize(
    ("ours", "peers", "machine", "steps"),
    [
        pytest.param(FLAT, [FLAT] * 3, step(15, 1.12), [], id="a hot GPU"),
        pytest.param(FLAT, [FLAT], step(29, 1.5), [], id="a hot GPU at the head"),
        pytest.param(FLAT, [step(15, 0.8), FLAT, FLAT], FLAT, [("peer faster", 15)], id="a faster peer"),
        pytest.param(FLAT, [step(15, 0.8)], FLAT, [("peer faster", 15)], id="the only peer"),
        pytest.param(FLAT, [step(29, 0.7)] * 2, FLAT, [], id="faster peers at the head"),
        pytest.param(FLAT, [step(10, 0.8)], step(20, 1.2), [("peer faster", 10)], id="a faster peer, then a hot GPU"),
        pytest.param(FLAT, [step(15, 1.3)], FLAT, [("peer slower", 15)], id="a slower peer"),
        pytest.param(step(15, 1.15), [FLAT] * 2, FLAT, [("slower", 15)], id="ours"),
        pytest.param(step(15, 1.15), [FLAT] * 2, step(15, 1.12), [("slower", 15)], id="ours on a hot GPU"),
        pytest.param(step(15, 1.15), [step(15, 0.8)], FLAT, [("peer faster", 15), ("slower", 15)], id="both"),
        pytest.param(step(29, 1.15), [], FLAT, [("slower", 29)], id="ours at the head"),
    ],
)
def test_only_our_own_slowdown_is_put_down_to_a_commit(tmp_path, ours, peers, machine, steps):
    write_times(tmp_path, ours, *peers, machine=machine)
    state = state_in(tmp_path)
    assert blamed(state.steps) == steps
    assert blamed(state.regressions) == [found for found in steps if found[0] == "slower"]


def test_a_series_that_is_dropped_is_reported_once_and_then_retired(tmp_path):
    write_run(tmp_path, 0, [PASSED, *erring(1e-3)])
    write_run(tmp_path, 1, [PASSED])
    assert blamed(state_in(tmp_path).regressions) == [("vanished", 1)]
    write_run(tmp_path, 2, [PASSED])
    state = state_in(tmp_path)
    assert (state.regressions, len(state.results)) == ([], 1)


@pytest.mark.parametrize(
    ("value", "text"),
    [(65536, "65,536"), (1.004, "1.004"), (0.99996, "0.99996"), (1, "1"), (25.23, "25.2"), (2e-7, "2e-07")],
)
def test_no_figure_is_rounded_into_another_story(value, text):
    assert figure(value) == text
