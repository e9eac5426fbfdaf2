"""The gate over the records of `make gpu`: its steps in their order, with their selections and their workloads."""

import random

import pytest

from dashboard_tools.generated import commit_of, timing, write_run
from rudnn_conformance._performance.make_gpu.agreement import SUBJECT
from rudnn_conformance._performance.make_gpu.gpu_run import steps_for
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching
from rudnn_conformance._performance.workloads.base import FLEX
from rudnn_conformance._performance.workloads.series import blank_of, judged
from rudnn_conformance.history import Failure, Peer, Series
from rudnn_conformance.history.analysis import compare_with_history, load_history, revisions_of

WORKLOADS = by_name(benchmarks())
FIRST, *_, LAST = steps_for(tune=False)


def words_of(step):
    """Without the number of workers, which no record holds."""
    return [word for word in step.arguments[1:] if word != "-n" and not word.isdecimal()]


TIMED_TWICE = next(iter(matching(words_of(LAST), WORKLOADS)))
TIMED_ONCE = next(name for name in WORKLOADS if name not in matching(words_of(LAST), WORKLOADS))


def make_gpu(folder, number, slower="", failing="", out_of_time=False):
    """As on the runner, where git knows no branch. Each commit finds the GPU at another temperature."""
    draw = random.Random(number)
    heat = draw.uniform(1, 1.15)
    for position, step in enumerate(steps_for(tune=False)):
        header = {"late": position / 100, "branch": "", "selection": tuple(sorted(words_of(step)))}
        if step.arguments[:1] != ("bench",):
            subject, selection = ("rudnn", ()) if step.arguments else (SUBJECT, ("agreement",))
            write_run(folder, number, [Series("linear", "gpu", "passed", subject)], **header | {"selection": selection})
            continue
        series = []
        for name, workload in matching([word for word in words_of(step) if word[0] != "-"], WORKLOADS).items():
            peers = [peer for peer in workload.peers() if peer != FLEX or step == LAST]
            peers = {peer: Peer(timing(1e-3 * heat * draw.gauss(1, 0.01))) for peer in peers}
            own = timing(1e-3 * heat * draw.gauss(1, 0.01) * (1.15 if name == slower else 1))
            failures = [Failure("bound", "out is wrong")] * (name == failing and step == FIRST)
            blank = blank_of(workload, "gpu")
            series.append(blank if out_of_time and step == LAST else judged(blank, failures, timing=own, peers=peers))
        write_run(folder, number, series, "bench", **header, **{"finished": ""} if out_of_time and step == LAST else {})


def verdict(folder):
    history = load_history([folder])
    return compare_with_history(history, revisions_of(history).of(history.runs[-1]))


@pytest.mark.parametrize("name", [TIMED_ONCE, TIMED_TWICE])
def test_the_narrower_last_step_hides_no_failure(tmp_path, name):
    make_gpu(tmp_path, 0)
    make_gpu(tmp_path, 1, failing=name)
    assert [change.kind for change in verdict(tmp_path).regressions] == ["new failure"]


def test_a_step_in_one_workload_is_found_at_its_commit_and_nothing_else_is(tmp_path):
    for number in range(12):
        make_gpu(tmp_path, number, out_of_time=number % 3 == 2)
    assert (verdict(tmp_path).mood, verdict(tmp_path).state.steps) == ("well", [])
    for number in range(12, 15):
        make_gpu(tmp_path, number, slower=TIMED_ONCE)
    (change,) = verdict(tmp_path).regressions
    assert (change.kind, change.first_after.clean_commit) == ("slower", commit_of(12))
