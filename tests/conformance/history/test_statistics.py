"""The speed gate's error rates, and change points, on simulated noise."""

import numpy as np
import pytest

from dashboard_tools.gate_study import SCENARIOS, simulate
from rudnn_conformance.history.analysis._statistics import expect, find_steps, rough_noise


def noise(runs, series=1, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, (runs, series))


def steps_in(column):
    return find_steps(column[:, 0], rough_noise(column)[0])


@pytest.mark.parametrize(("scenario", "trials"), [("2% noise", 1000), ("2% noise, three series at 10%", 400)])
def test_few_false_alarms_and_steps_caught_at_once(scenario, trials):
    alarms, caught = simulate(SCENARIOS[scenario], trials)
    assert alarms < 0.01
    assert caught >= 0.95


@pytest.mark.parametrize("runs", [1, 4, 19])
def test_a_short_history_flags_only_steps_over_a_quarter(runs):
    assert np.expm1(expect(noise(runs, 50)).limit) == pytest.approx(0.25)


def test_each_series_is_held_to_its_own_noise():
    limits = expect(noise(20, 300) * np.repeat([0.25, 1, 4], 100)).limit
    quiet, usual, loud = np.median(limits.reshape(3, 100), axis=1)
    assert quiet < 0.06 < usual < 0.15 < 0.3 < loud


def test_a_spike_moves_neither_level_nor_limit():
    earlier = noise(20, 100)
    earlier[12, 0] += 1
    expected = expect(earlier)
    assert abs(expected.level[0]) < 0.015
    assert expected.limit[0] < 0.11


def test_a_lasting_step_becomes_the_level_and_runs_may_be_missing():
    earlier = noise(30, 100)
    earlier[24:, 0] -= 0.3
    earlier[::4, 0] = np.nan
    expected = expect(earlier)
    assert expected.level[0] == pytest.approx(-0.3, abs=0.03)
    assert expected.limit[0] < 0.12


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
