"""Tell steps from noise. Every function takes logarithms, so that a difference is a ratio.

A matrix has a row per run, oldest first, and a column per series; NaN is a run without that series.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

FULL_HISTORY = 20  # earlier runs that it takes to know a series' noise
COARSE_STEP = 0.25  # with fewer, only steps over this are flagged
SMALLEST_STEP = 0.05  # never flagged below this, however quiet the series

_FALSE_ALARMS = 0.002  # per run, shared among its series
_STEP_SIGMAS = 5.5
_OUTLIER_SIGMAS = 4.0
_NOISE_FLOOR = 0.002


@dataclass(frozen=True)
class Expectation:
    """What earlier runs lead one to expect of each series."""

    level: np.ndarray
    limit: np.ndarray  # a run further than this from the level is a step
    runs: np.ndarray  # how many earlier runs had the series


def expect(earlier: np.ndarray, *, anchored: bool = False) -> Expectation:
    """Every column needs at least one value. If `anchored`, a last value that has left the level is the level."""
    runs = np.isfinite(earlier).sum(axis=0)
    rough = rough_noise(earlier)
    levels, runs_at_level = _levels(earlier, rough)
    residuals = earlier - levels
    residuals[np.abs(residuals) > _OUTLIER_SIGMAS * rough] = np.nan
    freedom = np.isfinite(residuals).sum(axis=0) - 1.0
    variance = np.maximum(np.nansum(residuals**2, axis=0) / np.maximum(freedom, 1), _NOISE_FLOOR**2)

    level = levels[-1]
    if anchored:
        last = _last_values(earlier)
        moved = (np.abs(last - level) > _OUTLIER_SIGMAS * rough) | (runs < 5)
        level, runs_at_level = np.where(moved, last, level), np.where(moved, 1, runs_at_level)

    limit = np.log1p(np.where(runs < FULL_HISTORY, COARSE_STEP, SMALLEST_STEP))
    if (known := freedom >= 4).any():
        variance, freedom = _shrink(variance[known], freedom[known])
        sigmas = -special.stdtrit(freedom, _FALSE_ALARMS / len(limit))
        level_variance = np.pi / 2 / runs_at_level[known]  # of a median
        limit[known] = np.maximum(limit[known], sigmas * np.sqrt(variance * (1 + np.minimum(level_variance, 1))))
    return Expectation(level, limit, runs)


def rough_noise(matrix: np.ndarray) -> np.ndarray:
    """Each series' noise, from the moves between runs, so steps hardly count. Never below the typical series' own."""
    moves = np.abs(np.diff(matrix, axis=0))
    known = np.isfinite(moves).sum(axis=0) >= 3
    if not known.any():
        return np.full(matrix.shape[1], 10 * _NOISE_FLOOR)
    noise = np.zeros(matrix.shape[1])
    noise[known] = _medians(moves[:, known]) / (math.sqrt(2) * special.ndtri(0.75))
    return np.maximum(noise, max(np.median(noise[known]), _NOISE_FLOOR))


def find_steps(values: np.ndarray, noise: float) -> list[int]:
    """The positions in one series, free of NaN, at which a new level begins. A level lasts at least two runs.

    Binary segmentation that looks through windows of every scale, so a short dip in a long history is found too.
    """
    smooth = _without_spikes(values)
    steps, pending = [], [(0, len(values))]
    while pending:
        start, stop = pending.pop()
        if split := _best_split(smooth[start:stop], noise):
            steps.append(start + split)
            pending += [(start, start + split), (start + split, stop)]
    edges = [0, *sorted(steps), len(values)]
    levels = [np.median(values[start:stop]) for start, stop in pairwise(edges)]
    large = np.abs(np.diff(levels)) >= math.log1p(SMALLEST_STEP)
    return [edge for edge, keep in zip(edges[1:-1], large, strict=True) if keep]


def _without_spikes(values: np.ndarray) -> np.ndarray:
    """The median of every three neighbours along the first axis."""
    if len(values) < 3:
        return values
    before, after = np.concatenate([values[1:2], values[:-1]]), np.concatenate([values[1:], values[-2:-1]])
    return np.clip(values, np.minimum(before, after), np.maximum(before, after))


def _best_split(values: np.ndarray, noise: float) -> int | None:
    count = len(values)
    if count < 4:
        return None
    sums = np.concatenate([[0.0], np.cumsum(values)])
    splits = np.arange(2, count - 1)
    widths = 2 ** np.arange(1, count.bit_length() + 1)[:, None]
    left, right = np.minimum(widths, splits), np.minimum(widths, count - splits)
    jump = (sums[splits + right] - sums[splits]) / right - (sums[splits] - sums[splits - left]) / left
    score = (np.abs(jump) * np.sqrt(left * right / (left + right))).max(axis=0)
    return int(splits[score.argmax()]) if score.max() > _STEP_SIGMAS * noise else None


def _levels(matrix: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each run's level in each series, and how many runs stand behind each series' last level."""
    present = np.isfinite(matrix)
    levels = np.tile(_medians(matrix), (len(matrix), 1))
    runs_at_level = present.sum(axis=0)
    flat = np.ptp(_without_spikes(matrix), axis=0) < _OUTLIER_SIGMAS * noise  # most series, and cheap to see
    for column in np.flatnonzero(~flat):
        rows = np.flatnonzero(present[:, column])
        for stretch in np.split(rows, find_steps(matrix[rows, column], noise[column])):
            levels[stretch[0] :, column] = np.median(matrix[stretch, column])
            runs_at_level[column] = len(stretch)
    return levels, runs_at_level


def _shrink(variance: np.ndarray, freedom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pull each variance towards the pooled one, the harder the more alike the series are (a moderated t-test)."""
    logs = np.log(variance) - special.digamma(freedom / 2) + np.log(freedom / 2)  # unbiased
    # A series that is plainly noisier than the rest would raise false alarms if pulled towards them.
    alike = special.chdtrc(freedom, freedom * variance / np.exp(np.median(logs))) > 1e-4
    pooled = np.exp(logs[alike].mean())
    unexplained = logs[alike].var() - special.polygamma(1, freedom[alike] / 2).mean()
    weights = alike * min(2 / max(unexplained, 0.01), (freedom[alike].sum() - freedom[alike].max()) / 2)
    return (freedom * variance + weights * pooled) / (freedom + weights), freedom + weights


def _medians(matrix: np.ndarray) -> np.ndarray:
    """As numpy's nanmedian by column, which is many times slower."""
    ordered, count, columns = np.sort(matrix, axis=0), np.isfinite(matrix).sum(axis=0), np.arange(matrix.shape[1])
    return (ordered[(count - 1) // 2, columns] + ordered[count // 2, columns]) / 2


def _last_values(matrix: np.ndarray) -> np.ndarray:
    return matrix[len(matrix) - 1 - np.isfinite(matrix)[::-1].argmax(axis=0), np.arange(matrix.shape[1])]
