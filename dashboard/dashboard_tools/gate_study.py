"""Simulate the speed gate: how often it cries wolf, and how often it catches a step at once.

python -m dashboard_tools.gate_study [--trials 2000] [--series 300] [--earlier 20]
"""

import argparse
from collections.abc import Callable

import numpy as np

from rudnn_conformance.history.analysis import FULL_HISTORY, judge_last

SERIES = 300
STEP = 0.15

Scenario = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def _after_a_speedup(draw: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    noise = draw.normal(0, 0.02, shape)
    noise[: shape[0] // 2, ::10] += 0.3
    return noise


SCENARIOS: dict[str, Scenario] = {
    "2% noise": lambda draw, shape: draw.normal(0, 0.02, shape),
    "0.5% to 4% noise, by series": lambda draw, shape: draw.normal(0, np.geomspace(0.005, 0.04, shape[1]), shape),
    "2% noise, three series at 10%": lambda draw, shape: draw.normal(
        0, np.where(np.arange(shape[1]) < 3, 0.1, 0.02), shape
    ),
    "2% noise, a tenth sped up halfway": _after_a_speedup,
    "2% noise with heavy tails (t, 5 degrees)": lambda draw, shape: draw.standard_t(5, shape) * 0.02 * np.sqrt(3 / 5),
}


def simulate(
    scenario: Scenario, trials: int, earlier: int = FULL_HISTORY, seed: int = 0, series: int = SERIES
) -> tuple[float, float]:
    """The share of runs with a false alarm, and of series in which a step in the same run is caught."""
    draw = np.random.default_rng(seed)
    alarms, caught = [], []
    for trial in range(trials):
        times = np.log1p(scenario(draw, (earlier + 1, series)))
        alarms.append(judge_last(times).slower.any())
        if trial % 5 == 0:  # each of these gives a verdict for every series, so fewer will do
            times[-1] += np.log1p(STEP)
            caught.append(judge_last(times).slower.mean())
    return float(np.mean(alarms)), float(np.mean(caught))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--series", type=int, default=SERIES)
    parser.add_argument("--earlier", type=int, default=FULL_HISTORY)
    arguments = parser.parse_args()
    print(f"{arguments.series} series, {arguments.earlier} earlier commits, {arguments.trials} trials")
    for name, scenario in SCENARIOS.items():
        alarms, caught = simulate(scenario, arguments.trials, arguments.earlier, series=arguments.series)
        print(f"{name:<42} false alarm in {alarms:6.2%} of runs, {STEP:.0%} step caught {caught:6.1%}", flush=True)


if __name__ == "__main__":
    main()
