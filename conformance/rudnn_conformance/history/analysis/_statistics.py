"""Tell steps from noise. Every function takes logarithms, so that a difference is a ratio.

A matrix has a row per commit, oldest first, and a column per series; NaN is a commit without that series.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import median

import numpy as np

from rudnn_conformance.history.analysis._noise import (
    OUTLIER_SIGMAS,
    Noise,
    medians,
    noise_of,
    rough_noise,
    without_spikes,
)

FULL_HISTORY = 20  # earlier commits that it takes to know a series' noise, and that make its baseline
COARSE_STEP = 0.25  # with fewer, only steps over this are flagged at once
SMALLEST_STEP = 0.05  # never flagged below this, however quiet the series

_PLAIN_STEP = 0.9  # flagged however noisy the series
_STEP_SIGMAS = 5.5
_FINEST_NOISE = 0.005  # levels that differ by less are not worth telling apart
_NOISE_WINDOW = 60
_SETTLED = 3  # commits at a faster level that make it the baseline
_ABRUPT = 0.07
# A smaller step is flagged once it has lasted. Commits: the variance of the lower median of that many.
_LASTING = {2: 0.5, 5: 0.32, 11: 0.16}


@dataclass(frozen=True)
class Judgement:
    """The last row of a matrix against each series' baseline."""

    baseline: np.ndarray
    rows: np.ndarray  # a mask of the earlier rows that make the baseline
    excess: np.ndarray  # over the baseline: of the last value, or of the last few if it takes those to tell
    limit: np.ndarray  # for that excess
    commits: np.ndarray  # how many earlier ones had the series

    @property
    def slower(self) -> np.ndarray:
        return self.excess > self.limit


def judge_last(
    matrix: np.ndarray, starts: np.ndarray | None = None, *, excuse_steps: bool = False, among: int = 0
) -> Judgement:
    """Every column ends in at least two values, with no NaN after its first. Its baseline is from row `starts` on.

    With `excuse_steps`, abrupt steps before the last row move the baseline along. Drift never does.
    `among` is the number of series that share the false alarms, if there are more than these.
    """
    rough = rough_noise(matrix[:-1])
    settled = np.full(matrix.shape[1], FULL_HISTORY)
    if excuse_steps:
        matrix = matrix.copy()
        for column in range(matrix.shape[1]):
            settled[column] = _level_out(matrix[:-1, column], rough[column])
    earlier, last = matrix[:-1], matrix[-1]
    commits = np.isfinite(earlier).sum(axis=0)
    levels, rows = _levels(earlier, rough, np.maximum(len(earlier) - commits, 0 if starts is None else starts))
    first = earlier[rows.argmax(axis=0), np.arange(len(last))]
    rows &= earlier - first <= np.maximum(math.log1p(COARSE_STEP), 2 * OUTLIER_SIGMAS * rough)  # a step at the second
    residuals = (earlier - levels)[-_NOISE_WINDOW:]
    # An outlier that the last value repeats is the start of a step, and says nothing of the noise.
    repeated = np.abs(last - earlier[-1]) < np.abs(residuals[-1]) / 2
    residuals[-1, repeated & (np.abs(residuals[-1]) > OUTLIER_SIGMAS * rough)] = np.nan
    noise = noise_of(residuals, rough, max(among, len(last)))
    baseline = medians(np.where(rows, earlier, np.nan))
    # A plain gain is the baseline at once, or the next commit could undo it unseen.
    gained = baseline - earlier[-1] > np.maximum(math.log1p(COARSE_STEP), 2 * _limit(noise, 1, 1))
    rows[:, gained], rows[-1, gained] = False, True
    baseline = np.where(gained, earlier[-1], baseline)
    behind = np.minimum(rows.sum(axis=0), settled)

    excess = last - baseline
    least = np.log1p(np.where(commits < FULL_HISTORY, COARSE_STEP, SMALLEST_STEP))
    limit = np.clip(_limit(noise, 1, behind), least, math.log1p(_PLAIN_STEP))
    since_baseline = len(earlier) - rows.argmax(axis=0)
    for count, variance in _LASTING.items():
        if count < len(matrix):
            lasting = np.sort(matrix[-count:], axis=0)[(count - 1) // 2] - baseline
            allowed = np.maximum(math.log1p(SMALLEST_STEP), _limit(noise, variance, behind))
            stands = (lasting > allowed) & (last - baseline > lasting / 2) & noise.known & (since_baseline >= count)
            stands &= excess <= limit
            excess, limit = np.where(stands, lasting, excess), np.where(stands, allowed, limit)
    return Judgement(baseline, rows, excess, limit, commits)


def find_steps(values: np.ndarray, noise: float) -> list[int]:
    """The positions in one series, free of NaN, at which a level begins that is SMALLEST_STEP from the one before."""
    edges = [0, *_splits(values, noise), len(values)]
    if len(edges) == 2:
        return []
    levels = [np.median(values[start:stop]) for start, stop in pairwise(edges)]
    large = np.abs(np.diff(levels)) >= math.log1p(SMALLEST_STEP)
    return [edge for edge, keep in zip(edges[1:-1], large, strict=True) if keep]


def moves_at(values: np.ndarray, positions: list[int], reach: int = 10) -> list[float]:
    """How far the level moves at each position, by up to `reach` values on either side."""
    edges = [0, *positions, len(values)]
    return [
        median(values[at : min(stop, at + reach)].tolist()) - median(values[max(start, at - reach) : at].tolist())
        for start, at, stop in zip(edges, positions, edges[2:], strict=False)
    ]


def _limit(noise: Noise, variance: float, behind: np.ndarray | int) -> np.ndarray:
    """For a figure with this share of one value's variance, against the median of `behind` values."""
    reach = np.where((variance >= _LASTING[2]) | (behind < 7), noise.reach, noise.reach_of_medians)
    return reach * np.sqrt(variance + np.minimum(np.pi / 2 / behind, 1))


def _splits(values: np.ndarray, noise: float) -> list[int]:
    """Binary segmentation through windows of every scale, so a short dip in a long history is found too.

    A level lasts at least two commits.
    """
    smooth = without_spikes(values)
    steps, pending = [], [(0, len(values))]
    while pending:
        start, stop = pending.pop()
        if split := _best_split(smooth[start:stop], max(noise, _FINEST_NOISE)):
            steps.append(start + split)
            pending += [(start, start + split), (start + split, stop)]
    return sorted(steps)


def _best_split(values: np.ndarray, noise: float) -> int | None:
    if len(values) < 4:
        return None
    sums = np.concatenate([[0.0], np.cumsum(values)])
    starts, stops, left_weights, right_weights = _windows(len(values))
    middles = sums[2:-2]
    scores = np.abs((sums.take(stops) - middles) * right_weights - (middles - sums.take(starts)) * left_weights)
    best = int(scores.argmax())
    return 2 + best % len(middles) if scores.flat[best] > _STEP_SIGMAS * noise else None


@lru_cache(maxsize=16)
def _windows(count: int) -> tuple[np.ndarray, ...]:
    """By width and split: where the windows on either side end, and the weights that make their sums a z-score."""
    splits, widths = np.arange(2, count - 1), 2 ** np.arange(1, count.bit_length() + 1)[:, None]
    left, right = np.minimum(widths, splits), np.minimum(widths, count - splits)
    weights = np.sqrt(left * right / (left + right))
    return splits - left, splits + right, weights / left, weights / right


def _levels(matrix: np.ndarray, noise: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's level, and a mask of the baseline: the first values of the fastest level from `starts` on.

    Later values never join it, so no drift can move it.
    """
    numbers = np.arange(len(matrix))[:, None]
    levels = np.tile(medians(matrix), (len(matrix), 1))
    first, stop = starts.copy(), starts + FULL_HISTORY
    smooth = without_spikes(matrix)
    flat = np.fmax.reduce(smooth) - np.fmin.reduce(smooth) < OUTLIER_SIGMAS * noise  # most series, and cheap to see
    for column in np.flatnonzero(~flat):
        values = matrix[:, column]
        top = int(np.isfinite(values).argmax())
        edges = [top + split for split in _splits(values[top:], noise[column])]
        lowest = math.inf
        for begin, end in pairwise([top, *edges, len(values)] if edges else []):
            levels[begin:end, column] = np.median(values[begin:end])
            begin = max(begin, starts[column])
            counts = end - begin >= _SETTLED or (end > begin and lowest == math.inf)
            if counts and (level := np.median(values[begin:end][:FULL_HISTORY])) < lowest:
                lowest, first[column], stop[column] = level, begin, min(end, begin + FULL_HISTORY)
    return levels, (numbers >= first) & (numbers < stop)


def _level_out(column: np.ndarray, noise: float) -> int:
    """Shift, in place, what came before each abrupt step to the level after it. Returns the commits since the last."""
    values = column[np.isfinite(column).argmax() :]
    smooth = np.concatenate([values[:1], without_spikes(values)[1:-1], values[-1:]])[-len(values) :]
    jumps = np.abs(np.diff(smooth))
    drift = abs(np.median(np.diff(values))) if len(values) > 4 else 0
    beside = np.maximum(np.append(jumps[1:], 0), np.append(0, jumps[:-1]))[: len(jumps)]
    alone = (jumps - drift > max(_ABRUPT, OUTLIER_SIGMAS * noise)) & (jumps > 2 * beside)
    positions = (np.flatnonzero(alone | (jumps > math.log1p(COARSE_STEP))) + 1).tolist()
    for position, move in zip(positions, moves_at(values, positions), strict=True):
        values[:position] += move
    return len(values) - max(positions, default=0)
