"""The search behind `rudnn tune`. Plans are really built and checked; only the clock is made up."""

import dataclasses
import json
import re

import pytest
import torch

import rudnn
from rudnn.runtime import TARGETS, Plan, extend_table, recorded_plans
from rudnn.runtime.tuned import reload_table
from rudnn_conformance._performance.compile.building import builds_of
from rudnn_conformance._performance.tune import search as tuning
from rudnn_conformance._performance.tune.command import tune_report
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.layers import Linear, Softmax
from rudnn_conformance._performance.workloads.serving import Decode
from rudnn_conformance._workers.pool import JobError, OutOfTimeError

WORKLOAD = Softmax(rows=2, length=512)
CAUSAL = Attention(batch=1, heads=2, length=1024, head_size=64, pattern="causal")


class InProcess:
    """Stands in for both the pool and the timing worker."""

    def map(self, function, jobs):
        return [(job, function(job)) for job in jobs]

    def call(self, function, *arguments):
        return function(*arguments)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDNN_PLANS", str(tmp_path / "plans.json"))
    reload_table()
    yield tmp_path / "plans.json"
    reload_table()


@pytest.fixture
def search(table, monkeypatch):
    """Tunes under a clock that gives `seconds(plan)` for the plan that a call really uses."""

    def run(seconds, workload=WORKLOAD, changes=({"cols": 0.5}, {"cols": 2}, {"depth": 2}), timer=None):
        def time(tensors, calls, effort, seed):
            samples = {}
            for name, call in calls.items():
                with recorded_plans() as choices:
                    call()
                samples[name] = [seconds(choices[0].plan) * noise for noise in (0.95, 0.98, 1, 1.02, 1.05)]
            return samples

        def neighbours(plan):
            scaled = ({name: int(getattr(plan, name) * by) for name, by in change.items()} for change in changes)
            return [dataclasses.replace(plan, **fields) for fields in scaled]

        monkeypatch.setattr(tuning, "time_calls", time)
        monkeypatch.setattr(tuning, "neighbours", neighbours)
        tuner = tuning.Tuner(TARGETS["sm_90"], "cpu", InProcess(), timer or InProcess())
        return tuner, [*tuner.searches([workload])]

    return run


def distance_from_128(plan):
    return 1 + abs(plan.cols - 128) / 128


def test_the_fastest_plan_is_found_saved_and_used(search, table):
    tuner, steps = search(distance_from_128)
    found = steps[-1]
    assert (found.first.cols, found.best.cols, found.gain) == (512, 128, pytest.approx(4))
    assert found.best.depth == found.first.depth  # softmax ignores it, so such plans are not even timed
    assert "4.00×" in tune_report([found.as_series()])
    extend_table(table, tuner.table)
    with recorded_plans() as choices:
        rudnn.softmax(torch.zeros(2, 512, dtype=torch.bfloat16))
    assert choices[0].plan == found.best
    assert list(json.loads(table.read_text())["plans"]) == [found.key]


def test_a_gain_within_the_noise_changes_nothing(search):
    tuner, [found] = search(lambda plan: 1 if plan.cols == 512 else 0.97)
    assert (tuner.table, found.best) == ({}, found.first)


def test_a_fast_plan_with_a_wrong_result_is_reported_and_not_kept(search, monkeypatch):
    def softmax(x, real=rudnn.softmax):
        with recorded_plans() as choices:
            result = real(x)
        return result * 2 if choices[0].plan.cols == 256 else result

    monkeypatch.setattr(rudnn, "softmax", softmax)
    tuner, [found] = search(distance_from_128)
    assert tuner.table == {}
    assert re.search(r"cols=256.*error / bound", found.as_series().failures[0].message)


def test_a_plan_that_crashes_is_left_out_and_the_others_are_timed(search):
    class Crashing(InProcess):
        def call(self, function, *arguments):
            for name, plan in arguments[4].items():
                if plan.cols == 1024:
                    raise JobError("the process died", stage=name)
            return function(*arguments)

    _, steps = search(distance_from_128, timer=Crashing())
    assert steps[-1].best.cols == 128
    assert steps[-1].as_series().outcome == "failed"


def test_what_was_found_before_the_time_limit_is_kept(search):
    class OneStep(InProcess):
        calls = 0

        def call(self, function, *arguments):
            self.calls += 1
            if self.calls > 1:
                raise OutOfTimeError("the time limit was reached")
            return function(*arguments)

    tuner, [found] = search(distance_from_128, timer=OneStep())
    assert tuner.table[found.key]["cols"] == 256


def test_plans_that_spill_or_do_not_fit_are_never_run(search):
    changes = ({"stages": 16}, {"rows": 2, "cols": 4, "depth": 0.25})
    workload = Linear(rows=256, in_features=256, out_features=256)
    _, [found] = search(lambda plan: pytest.fail(f"{plan} was timed"), workload, changes)
    assert found.verdicts == {"do not fit": 1, "spill": 1}


def test_plans_that_overwrite_registers_in_flight_are_never_run(search, miscompiled):
    workload = Linear(rows=256, in_features=256, out_features=256)
    _, [found] = search(lambda plan: pytest.fail(f"{plan} was timed"), workload, ({"depth": 0.5},))
    assert found.verdicts == {"overwrite registers in flight": 1}
    assert "miscompiled" in found.as_series().failures[0].message  # the plan in use has the fault too


def first_step(monkeypatch, workload, seconds):
    """The plans that the search times first, with nothing compiled or run, and the table afterwards."""
    timed = []

    def inspect(workload, target, table, key, plan):
        with tuning._in_table(table, key, plan):
            builds = builds_of(workload, target, dry_run=True)[1]
        return [tuning._Launch(build.variant, build.grid, "", "") for build in builds]

    def check_and_time(workload, device, table, key, plans, effort, seed):
        timed.extend(plans.values())
        return {name: [seconds(plan)] * 5 for name, plan in plans.items()}, []

    monkeypatch.setattr(tuning, "_inspect", inspect)
    monkeypatch.setattr(tuning, "_check_and_time", check_and_time)
    tuner = tuning.Tuner(TARGETS["sm_90"], "cpu", InProcess(), InProcess())
    next(tuner.searches([workload]))
    return timed, tuner.table


@pytest.mark.parametrize(
    ("workload", "tiles"),
    [
        (CAUSAL, {(128, 128, 8, 2)}),
        (Decode(batch=8, length=1024, page_size=16), {(16, 32, 4, 4), (16, 128, 8, 2)}),
    ],
)
def test_the_first_step_tries_what_others_autotuning_chose(table, monkeypatch, workload, tiles):
    monkeypatch.setattr(tuning, "neighbours", lambda plan: [])
    timed, _ = first_step(monkeypatch, workload, lambda plan: 1)
    assert {(plan.rows, plan.cols, plan.warps, plan.stages) for plan in timed[1:]} == tiles


@pytest.mark.parametrize(("seconds", "kernel"), [(0.8, "attention_forward_hopper"), (1.2, "attention_forward")])
def test_the_faster_of_the_two_forward_kernels_is_saved_and_used(table, monkeypatch, seconds, kernel):
    timed, found = first_step(monkeypatch, CAUSAL, lambda plan: seconds if plan.warp_groups else 1)
    assert {plan.warp_groups for plan in timed} == {0, 2, 3}
    extend_table(table, found)
    assert [build.kernel for build in builds_of(CAUSAL, "sm_90", dry_run=True)[1]] == [kernel]


def test_neighbours_are_valid_plans_that_between_them_move_every_field():
    plan = Plan(128, 16, warps=4, stages=1)
    found = tuning.neighbours(plan)
    assert len({plan, *found}) == len(found) + 1
    assert all(min(each.rows, each.cols, each.depth) >= 16 and min(each.stages, each.splits) >= 1 for each in found)
    moved = {name for each in found for name, value in vars(each).items() if value != getattr(plan, name)}
    assert moved == {"rows", "cols", "depth", "warps", "stages", "descriptors", "splits", "warp_groups"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="shows what happens without a GPU")
def test_tuning_without_a_gpu_is_refused(command):
    result, run = command("tune")
    assert (result.returncode, run) == (2, None)
    assert "needs a GPU" in result.stderr
