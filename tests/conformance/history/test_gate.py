"""Histories over which `rudnn compare` must not say that all is well, and how a regression is accepted."""

import random
from dataclasses import replace

import pytest

from dashboard_tools.generated import commit_of, tail_failure, timing, write_run
from rudnn_conformance.history import Accuracy, Failure, Resources, Series

PASSED = Series("attention", "gpu", "passed", dtype="float16", cases=40)
FAILED = replace(PASSED, outcome="failed", failures=(tail_failure(),))
OTHER = replace(PASSED, suite="linear")


def timed(seconds, case="dense"):
    return Series("attention", "gpu", "passed", case=case, timing=timing(seconds))


def erring(rms):
    return replace(PASSED, case="normal", accuracy=Accuracy(0.2, rms))


def spilling(count):
    return Series("attention", "compiled", "passed", target="sm_90", resources=Resources(255, count, 0))


GOOD_AND_BAD = [
    pytest.param(PASSED, FAILED, id="failing"),
    pytest.param(timed(1), timed(2), id="twice slower"),
    pytest.param(erring(1e-3), erring(2e-3), id="less accurate"),
    pytest.param(spilling(0), spilling(8), id="spilling"),
    pytest.param(PASSED, replace(PASSED, outcome="unsupported"), id="unsupported"),
]


def test_a_failure_on_main_is_not_compared_backwards_with_another_branch(tmp_path, compare):
    write_run(tmp_path, 0, [PASSED], branch="feature")
    write_run(tmp_path, 1, [FAILED])
    result = compare("main")
    assert (result.exit_code, "fixed" in result.stdout) == (1, False)


def test_a_base_that_was_run_last_is_still_the_base(tmp_path, compare):
    write_run(tmp_path, 1, [FAILED], committed="2024-12-02T00:00:00Z")
    write_run(tmp_path, 0, [PASSED], late=2, committed="2024-12-01T00:00:00Z")
    assert compare(commit_of(0)).exit_code == 1


@pytest.mark.parametrize(("good", "bad"), GOOD_AND_BAD)
@pytest.mark.parametrize("code", [{}, {"dirty": True, "commit": commit_of(0)}, {"commit": ""}], ids=str)
def test_running_again_changes_no_verdict(tmp_path, compare, good, bad, code):
    write_run(tmp_path, 0, [good])
    for again in range(5):
        write_run(tmp_path, 1, [bad], late=again, **code)
    assert compare().exit_code == compare("main").exit_code == 1


@pytest.mark.parametrize(("good", "bad"), GOOD_AND_BAD)
def test_a_regression_stands_on_its_branch_until_it_is_mended(tmp_path, compare, good, bad):
    for number, series in enumerate([good, bad, bad, bad, bad, bad, bad]):
        write_run(tmp_path, number, [series])
    result = compare()
    assert (result.exit_code, f"{commit_of(0)[:8]}..{commit_of(1)[:8]}" in result.stdout) == (1, True)
    write_run(tmp_path, 7, [bad], branch="feature")
    assert compare("main").exit_code == 0  # it is main's doing
    write_run(tmp_path, 8, [good])
    assert compare().exit_code == 0
    write_run(tmp_path, 1, [bad], late=9)
    assert compare().exit_code == 1


def test_a_lucky_rerun_does_not_clear_a_failure(tmp_path, tmp_path_factory, compare):
    write_run(tmp_path, 0, [PASSED])
    write_run(tmp_path, 1, [FAILED])
    write_run(again := tmp_path_factory.mktemp("again"), 1, [PASSED], late=1)
    assert compare("main", again).exit_code == 1


@pytest.mark.parametrize("drifting", [timed, lambda factor: erring(factor * 1e-3)], ids=["time", "error"])
def test_drift_is_caught_with_any_base_and_can_be_accepted(tmp_path, compare, accept, drifting):
    draw = random.Random(0)
    for number in range(45):
        write_run(tmp_path, number, [drifting(1.03 ** max(number - 20, 0) * draw.gauss(1, 0.01))])
    for result in (compare(), compare("main"), compare(commit_of(43), commit_of(44))):
        assert (result.exit_code, "step by step" in result.stdout) == (1, True)
    assert accept("--reason", "it is exact now").exit_code == 0
    assert (compare().exit_code, compare(commit_of(42), commit_of(43)).exit_code) == (0, 1)
    write_run(tmp_path, 45, [drifting(1.03**24)])
    assert compare().exit_code == 0
    write_run(tmp_path, 46, [drifting(3)])
    assert compare().exit_code == 1


@pytest.mark.parametrize(("good", "bad"), GOOD_AND_BAD[1:])
def test_an_acceptance_outlives_a_squash(tmp_path, compare, accept, good, bad):
    write_run(tmp_path, 0, [good])
    write_run(tmp_path, 1, [bad], branch="feature")
    assert compare("main").exit_code == 1
    assert accept("--reason", "meant").exit_code == compare("main").exit_code == 0
    write_run(tmp_path, 2, [good])
    write_run(tmp_path, 3, [bad])
    assert compare().exit_code == 0


def test_only_what_is_named_is_accepted_and_never_a_failure_that_still_occurs(tmp_path, compare, accept):
    write_run(tmp_path, 0, [PASSED, timed(1), timed(1, "decode")])
    write_run(tmp_path, 1, [FAILED, timed(2), timed(2, "decode")])
    assert "'conv'" in accept("conv", "--reason", "meant").stderr
    assert accept("decode", "--reason", "meant").exit_code == 0
    assert "2 regressions" in compare().stdout
    assert "--known" in accept("--reason", "meant").stdout
    assert "1 regression." in compare().stdout
    assert accept("--reason", "meant").exit_code == 2


def test_a_failure_whose_cases_are_no_longer_run_can_be_let_go(tmp_path, compare, accept):
    write_run(tmp_path, 0, [FAILED])
    write_run(tmp_path, 1, [PASSED], selection=("gradients=False",))
    assert "have not run again" in compare().stdout
    assert accept("--reason", "it has no backward pass").exit_code == compare().exit_code == 0
    write_run(tmp_path, 2, [FAILED])
    assert compare().exit_code == 1


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:-20], lambda text: "", lambda text: "{}"], ids=["torn", "empty", "other"]
)
def test_a_damaged_record_of_the_head_leaves_no_verdict(tmp_path, compare, spoil):
    paths = [write_run(tmp_path / str(number), number, [PASSED]) for number in range(3)]
    paths[2].write_text(spoil(paths[2].read_text()))
    for arguments in ((), ("main",), ("main", "--allow-no-base"), ("main", "main"), ("main", paths[2].parent)):
        result = compare(*arguments)
        assert (result.exit_code, paths[2].name in result.stderr) == (2, True)
    write_run(tmp_path, 3, [PASSED])
    write_run(tmp_path, 4, [PASSED])
    (tmp_path / "plans.json").write_text("{}")
    assert compare().exit_code == 0


def test_a_head_that_lacks_a_command_fails_unless_it_is_said_to_be_partial(tmp_path, compare):
    write_run(tmp_path, 0, [PASSED])
    write_run(tmp_path, 0, [timed(1), timed(1, "decode")], "bench")
    record = write_run(tmp_path / "new", 1, [PASSED], branch="feature")
    for arguments in ((), ("main",), ("main", record.parent, "--allow-no-base"), (commit_of(0), commit_of(1))):
        result = compare(*arguments)
        assert (result.exit_code, "the whole command" in result.stdout) == (1, True)
    assert compare("main", "--partial").exit_code == compare("main", record).exit_code == 0


@pytest.mark.parametrize(("kept", "name"), [([], "compile"), (["linear"], "attention")], ids=["command", "suite"])
def test_what_vanished_as_a_whole_is_told_apart_by_its_target(tmp_path, compare, kept, name):
    def compiled(suites):
        return [
            replace(spilling(0), suite=suite, case=case, target=target)
            for suite in suites
            for case in ("dense", "paged")
            for target in ("sm_80", "sm_90")
        ]

    write_run(tmp_path, 0, compiled(["attention", "linear"]), "compile")
    for number in (0, 1):
        write_run(tmp_path, number, [PASSED])
    if kept:
        write_run(tmp_path, 1, compiled(kept), "compile")
    shown = compare(commit_of(0), commit_of(1)).stdout
    assert [shown.count(f"{name} · {target}") for target in ("sm_80", "sm_90")] == [1, 1]


@pytest.mark.parametrize(
    ("extra", "status"),
    [
        ({"hardware": "Other GPU"}, 1),
        ({"selection": ("linear",)}, 1),
        ({"profile": "nightly"}, 0),
        ({"command": "faults"}, 0),
    ],
    ids=str,
)
def test_a_named_base_s_machines_and_suites_are_due_but_not_its_occasional_runs(tmp_path, compare, extra, status):
    write_run(tmp_path, 0, [PASSED], selection=("attention",))
    write_run(tmp_path, 0, [OTHER], **extra)
    write_run(tmp_path, 1, [PASSED], selection=("attention",), branch="feature")
    assert compare("main").exit_code == status


def test_one_cpu_stands_in_for_another(tmp_path, compare):
    for number, machine in enumerate(("One CPU", "Another CPU")):
        write_run(tmp_path, number, [replace(PASSED, evidence="interpreter")], hardware=machine)
    assert compare("main", "--allow-no-base").exit_code == 0


@pytest.mark.parametrize(
    "kind", [{"selection": ("attention",)}, {"profile": "ci"}, {"hardware": "B"}, {"generator": 2}], ids=str
)
def test_a_failing_run_of_a_new_kind_fails(tmp_path, compare, kind):
    write_run(tmp_path, 0, [PASSED])
    write_run(tmp_path, 1, [FAILED], branch="feature", **kind)
    assert compare().exit_code == compare("main", "--allow-no-base").exit_code == 1


def test_a_series_that_fails_in_a_new_way_is_a_new_failure(tmp_path, compare):
    write_run(tmp_path, 0, [FAILED])
    write_run(tmp_path, 1, [FAILED], branch="feature")
    same = compare("main", "--markdown")
    assert (same.exit_code, "✅" in same.stdout, "1 series still fails" in same.stdout) == (0, False, True)
    write_run(tmp_path, 2, [replace(FAILED, failures=(Failure("crash", "it died"),))], branch="feature")
    assert compare("main").exit_code == 1


def test_a_run_that_was_cut_short_is_no_pass(tmp_path, compare):
    write_run(tmp_path, 0, [PASSED, replace(OTHER, outcome="not_run")], finished="")
    assert (compare().exit_code, "Incomplete" in compare().stdout) == (2, True)
    write_run(tmp_path, 0, [PASSED, OTHER], late=0.5)
    assert compare().exit_code == 0


@pytest.mark.parametrize("narrower", [{"profile": "quick"}, {"seed": 1}], ids=str)
def test_a_branch_s_failure_counts_against_main_until_its_own_cases_pass(tmp_path, compare, narrower):
    usual = {"profile": "ci", "seed": 0}
    write_run(tmp_path, 0, [PASSED], **usual)
    write_run(tmp_path, 1, [FAILED], branch="feature", **usual)
    record = write_run(tmp_path / "new", 2, [PASSED], branch="feature", **usual | narrower)
    for arguments in (("main",), ("main", record.parent), (commit_of(0), commit_of(2))):
        result = compare(*arguments)
        assert (result.exit_code, "still failing" in result.stdout) == (1, True)
    assert compare(commit_of(1), commit_of(2)).exit_code == 0  # this base has it too
    write_run(tmp_path, 3, [PASSED], branch="feature", **usual)
    assert compare("main").exit_code == 0


@pytest.mark.parametrize("other", [{"profile": "ci"}, {"seed": 1}, {"selection": ("gradients=False",)}], ids=str)
def test_a_failure_that_was_mended_excuses_no_later_one(tmp_path, compare, other):
    for number, series in enumerate([FAILED, PASSED]):
        write_run(tmp_path, number, [series], profile="quick", seed=0)
    write_run(tmp_path, 2, [FAILED], branch="feature", **{"profile": "quick", "seed": 0} | other)
    result = compare("main")
    assert (result.exit_code, "new failure" in result.stdout) == (1, True)


def test_a_longer_profile_s_failure_excuses_none_in_cases_that_passed(tmp_path, compare):
    write_run(tmp_path, 0, [FAILED], profile="ci")
    write_run(tmp_path, 0, [PASSED], profile="quick")
    write_run(tmp_path, 1, [FAILED], profile="quick", branch="feature")
    assert compare("main").exit_code == 1


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        pytest.param(erring(1e-3), erring(2e-3), id="less accurate"),
        pytest.param(PASSED, replace(PASSED, outcome="unsupported"), id="unsupported"),
        pytest.param(PASSED, replace(PASSED, cases=26, figures={"unsupported": 14}), id="fewer cases"),
    ],
)
def test_another_cpu_hides_no_regression(tmp_path, compare, accept, good, bad):
    def write(number, series, **fields):
        write_run(tmp_path, number, [replace(series, evidence="interpreter")], hardware=f"CPU {number}", **fields)

    write(0, good)
    write(1, good, branch="feature")
    assert compare("main").exit_code == 0
    write(2, bad, branch="feature")
    assert compare("main").exit_code == 1
    assert compare().exit_code == 1
    write(3, good, branch="feature")
    assert compare().exit_code == 0
    write(4, bad, branch="feature")
    assert accept("--reason", "meant").exit_code == 0
    write(5, bad, branch="feature")
    assert compare().exit_code == 0


def test_another_cpu_s_order_of_summation_is_no_regression(tmp_path, compare):
    for number, rms in enumerate([1.16e-7, 1.68e-7]):
        series = replace(erring(rms), evidence="interpreter", dtype="float32")
        write_run(tmp_path, number, [series], hardware=f"CPU {number}")
    assert compare().exit_code == 0


def test_a_wider_precision_class_hides_no_lost_accuracy(tmp_path, compare):
    write_run(tmp_path, 0, [erring(1e-3)])
    write_run(tmp_path, 1, [erring(1e-2)], selection=("--precision relaxed",))
    assert compare().exit_code == 1


def test_a_new_generator_hides_no_lost_cases_and_an_old_one_keeps_its_baseline(tmp_path, compare):
    write_run(tmp_path, 0, [PASSED, erring(1e-3)])
    write_run(tmp_path, 1, [replace(PASSED, cases=26, figures={"unsupported": 14}), erring(1e-3)], generator=2)
    assert "fewer cases" in compare().stdout
    write_run(tmp_path, 2, [PASSED, erring(5e-3)], branch="feature")
    assert "less accurate" in compare("main").stdout


@pytest.mark.parametrize("dropped", ["check", "bench"])
def test_running_uncommitted_changes_again_retires_nothing(tmp_path, compare, dropped):
    write_run(tmp_path, 0, [PASSED, OTHER] if dropped == "check" else [PASSED])
    if dropped == "bench":
        write_run(tmp_path, 0, [timed(1)], "bench")
    for again in (1, 2, 3):
        write_run(tmp_path, 0, [PASSED], late=again, dirty=True)
        assert compare().exit_code == 1


def test_a_pass_of_other_cases_beside_a_failure_does_not_let_it_be_accepted(tmp_path, compare, accept):
    write_run(tmp_path, 0, [PASSED, timed(1)], profile="ci")
    write_run(tmp_path, 1, [FAILED, timed(2)], profile="ci")
    write_run(tmp_path, 1, [PASSED], late=0.1, profile="quick")
    assert accept("--reason", "it may be slower").exit_code == 0
    assert "new failure" in compare().stdout


def test_accepting_that_a_series_was_not_run_does_not_accept_that_it_is_unsupported(tmp_path, compare, accept):
    write_run(tmp_path, 0, [PASSED, OTHER])
    write_run(tmp_path, 1, [PASSED])
    assert accept("--reason", "not today").exit_code == compare().exit_code == 0
    write_run(tmp_path, 2, [PASSED, replace(OTHER, outcome="unsupported")])
    assert compare().exit_code == 1


def test_an_acceptance_on_a_branch_that_was_never_merged_runs_out(tmp_path, compare, accept):
    write_run(tmp_path, 0, [spilling(0)])
    write_run(tmp_path, 1, [spilling(8)], branch="feature")
    assert accept("--reason", "meant").exit_code == 0
    write_run(tmp_path, 200, [spilling(0)])  # 50 days later
    write_run(tmp_path, 201, [spilling(8)])
    assert compare().exit_code == 1
