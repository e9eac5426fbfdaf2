"""The speed gate's error rates, and change points, on simulated noise."""

import numpy as np
import pytest

from dashboard_tools.gate_study import SCENARIOS, simulate
from rudnn_conformance.history.analysis._noise import rough_noise
from rudnn_conformance.history.analysis._statistics import find_steps, judge_last

HEAVY = "2% noise with heavy tails (t, 5 degrees)"


def noise(runs, series=1, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, (runs, series))


def steps_in(column):
    return find_steps(column[:, 0], rough_noise(column)[0])


@pytest.mark.parametrize(
    ("scenario", "series"), [("2% noise", 300), ("2% noise", 8), ("2% noise, three series at 10%", 300)]
)
def test_few_false_alarms_and_steps_caught_at_once(scenario, series):
    alarms, caught = simulate(SCENARIOS[scenario], 200, series=series)
    assert alarms < 0.02
    assert caught >= 0.9


@pytest.mark.parametrize("series", [300, 30])
def test_heavy_tails_raise_few_false_alarms(series):
    assert simulate(SCENARIOS[HEAVY], 400, series=series)[0] < 0.02


def test_under_heavy_tails_a_step_is_caught_once_it_has_lasted():
    times = np.log1p(SCENARIOS[HEAVY](np.random.default_rng(0), (23, 300)))
    times[20:, :30] += np.log(1.15)
    slower = judge_last(times).slower
    assert (slower[:30].mean() >= 0.9, slower[30:].any()) == (True, False)


@pytest.mark.parametrize("series", [1, 24, 300])
@pytest.mark.parametrize("age", [2, 3, 8])
def test_a_step_is_never_taken_for_heavy_tails_as_it_ages(series, age):
    times = noise(25 + age, series) * 0.75
    times[25:, ::4] += np.log(1.15)
    assert judge_last(times).slower.tolist() == [column % 4 == 0 for column in range(series)]


@pytest.mark.parametrize("hit", [slice(1), slice(100)], ids=["one series", "a third"])
def test_a_slow_commit_that_was_undone_does_not_blunt_the_gate(hit):
    times = noise(21, 300)
    times[12, hit] += 0.3
    times[-1] += np.log(1.15)
    assert judge_last(times).slower.mean() >= 0.9


def test_no_spikes_excuse_a_kernel_that_is_half_as_slow_again():
    times = noise(41, 100) + 0.8 * (np.random.default_rng(1).random((41, 100)) < 0.03)
    times[-1] = np.log(1.5) + 0.04
    assert judge_last(times).slower.mean() > 0.95


@pytest.mark.parametrize("runs", [1, 4, 19])
def test_a_short_history_flags_only_steps_over_a_quarter(runs):
    assert np.expm1(judge_last(noise(runs + 1, 50)).limit) == pytest.approx(0.25)


def test_each_series_is_held_to_its_own_noise():
    limits = judge_last(noise(21, 300) * np.repeat([0.25, 1, 4], 100)).limit
    quiet, usual, loud = np.median(limits.reshape(3, 100), axis=1)
    assert quiet < 0.06 < usual < 0.15 < 0.3 < loud


def test_a_spike_moves_neither_baseline_nor_limit():
    times = noise(21, 100)
    times[12, 0] += 1
    judged = judge_last(times)
    assert abs(judged.baseline[0]) < 0.015
    assert judged.limit[0] < 0.14


def test_a_gain_becomes_the_baseline_and_a_loss_does_not():
    times = noise(31, 100)
    times[22:, 0] -= 0.3
    times[22:, 1] += 0.3
    times[:7, :2] = np.nan
    judged = judge_last(times)
    assert judged.baseline[:2] == pytest.approx([-0.3, 0], abs=0.03)
    assert np.flatnonzero(judged.slower).tolist() == [1]


@pytest.mark.parametrize("excuse_steps", [False, True])
@pytest.mark.parametrize(("rate", "commits"), [(0.03, 24), (0.1, 8), (0.003, 200)])
def test_drift_cannot_move_the_baseline(rate, commits, excuse_steps):
    times = noise(commits + 1, 40) + np.log1p(rate) * np.arange(commits + 1)[:, None]
    assert judge_last(times, excuse_steps=excuse_steps).slower.mean() >= (0.9 if excuse_steps else 1)


@pytest.mark.parametrize(
    ("runs", "start", "stop", "found"),
    [(20, 10, 20, [10]), (40, 38, 40, [38]), (1000, 600, 604, [600, 604]), (40, 20, 21, []), (40, 39, 40, [])],
    ids=["middle", "two runs old", "short dip in a long history", "spike", "last run alone"],
)
def test_change_points_fall_where_the_level_changes(runs, start, stop, found):
    column = noise(runs)
    column[start:stop] += np.log(1.2)
    assert steps_in(column) == found


def test_noise_alone_rarely_makes_a_change_point():
    assert sum(bool(steps_in(noise(200, seed=seed))) for seed in range(300)) <= 1
