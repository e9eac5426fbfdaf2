"""How far a timing strays when nothing has changed. Matrices are those of `_statistics`."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

OUTLIER_SIGMAS = 4.0

_FALSE_ALARMS = 0.004  # per run, shared among its series
_NOISE_FLOOR = 0.002
_WIDEST_TAIL = math.log(1.4)  # spikes, however wild, do not excuse a step of this size
# The tails that are tried: Student's t with these degrees of freedom, and at these scales.
_DEGREES = np.array([3, 4, 5, 6, 8, 11, 16, 30, 200])[:, None, None]
_SCALES = np.geomspace(0.5, 1.6, 36)[None, :, None]
_STRAY = 1e-5  # the least chance of any bin, so that one stray value does not decide the tail
_BINS = np.append(np.arange(0, 12, 0.25), np.inf)
_REACHES = np.geomspace(2, 60, 170)


@dataclass(frozen=True)
class Noise:
    """By series: the distance from its level that noise alone hardly ever covers. It is 0 where not `known`."""

    known: np.ndarray
    reach: np.ndarray  # of one value
    reach_of_medians: np.ndarray  # the same with normal tails, which a median of several values has


def noise_of(residuals: np.ndarray, rough: np.ndarray, among: int) -> Noise:
    """A series has too few values to show its own tails, so all series together give the shape, and each its scale."""
    usual = np.where(np.abs(residuals) > OUTLIER_SIGMAS * rough, np.nan, residuals)
    freedom = np.isfinite(usual).sum(axis=0) - 1.0
    variance = np.maximum(np.nansum(usual**2, axis=0) / np.maximum(freedom, 1), _NOISE_FLOOR**2)
    known, reach, normal = freedom >= 4, np.zeros(len(rough)), np.zeros(len(rough))
    if known.any():
        variance, freedom = _shrink(variance[known], freedom[known])
        sigma, chance = np.sqrt(variance), _FALSE_ALARMS / among
        scores = residuals[:, known] / sigma
        outliers = (np.abs(scores) > OUTLIER_SIGMAS).sum(axis=1)
        scores = scores[outliers < 3 + 4 * np.median(outliers)]  # many at once are a bad commit's, soon undone
        tail = max(_tail_reach(np.abs(scores), chance), _tail_reach(scores[scores > 0], chance))  # timings lean slow
        uncertain = -special.stdtrit(freedom, chance)  # allows for the error in sigma
        normal[known] = uncertain * sigma
        both = np.sqrt(tail**2 + uncertain**2 - special.ndtri(chance) ** 2) * sigma
        reach[known] = np.maximum(normal[known], np.minimum(both, _WIDEST_TAIL))
    return Noise(known, reach, normal)


def rough_noise(matrix: np.ndarray) -> np.ndarray:
    """Each series' noise, from the moves between commits, so steps hardly count. Never below the typical series'."""
    moves = np.diff(matrix, axis=0)
    counts = np.isfinite(moves).sum(axis=0)
    known = counts >= 3
    if not known.any():
        return np.full(matrix.shape[1], 10 * _NOISE_FLOOR)
    moves = moves[:, known]
    one_way = np.abs(np.nansum(np.sign(moves), axis=0)) == np.maximum(counts[known], 4)
    moves = moves - np.where((counts[known] >= 8) | one_way, medians(moves), 0)  # drift is not noise
    noise = np.zeros(matrix.shape[1])
    noise[known] = medians(np.abs(moves)) / (math.sqrt(2) * special.ndtri(0.75))
    return np.maximum(noise, max(np.median(noise[known]), _NOISE_FLOOR))


def without_spikes(values: np.ndarray) -> np.ndarray:
    """The median of every three neighbours along the first axis."""
    if len(values) < 3:
        return values
    before, after = np.concatenate([values[1:2], values[:-1]]), np.concatenate([values[1:], values[-2:-1]])
    return np.clip(values, np.fmin(before, after), np.fmax(before, after))


def medians(matrix: np.ndarray) -> np.ndarray:
    """As numpy's nanmedian along the first axis, which is many times slower."""
    ordered, count = np.sort(matrix, axis=0), np.isfinite(matrix).sum(axis=0, keepdims=True)
    return (np.take_along_axis(ordered, (count - 1) // 2, 0) + np.take_along_axis(ordered, count // 2, 0))[0] / 2


def _shrink(variance: np.ndarray, freedom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pull each variance towards the pooled one, the harder the more alike the series are (a moderated t-test)."""
    logs = np.log(variance) - special.digamma(freedom / 2) + np.log(freedom / 2)  # unbiased
    # A series that is plainly noisier than the rest would raise false alarms if pulled towards them.
    alike = special.chdtrc(freedom, freedom * variance / np.exp(np.median(logs))) > 1e-4
    pooled = np.exp(logs[alike].mean())
    unexplained = logs[alike].var() - special.polygamma(1, freedom[alike] / 2).mean()
    weights = alike * min(2 / max(unexplained, 0.01), (freedom[alike].sum() - freedom[alike].max()) / 2)
    return (freedom * variance + weights * pooled) / (freedom + weights), freedom + weights


def _tail_reach(scores: np.ndarray, chance: float) -> float:
    """The score that the next value exceeds with this chance, over all tails, each weighted by how well it fits."""
    in_bin, beyond = _tails()
    fits = in_bin @ np.histogram(scores[np.isfinite(scores)], _BINS)[0]
    weights = np.exp(fits - fits.max())
    return float(_REACHES[:-1][weights @ beyond[:, :-1] / weights.sum() > chance].max(initial=_REACHES[0]))


@cache
def _tails() -> tuple[np.ndarray, np.ndarray]:
    """For each tail: the logarithm of the chance of each bin, and the chance of exceeding each reach."""
    in_bin = -np.diff(special.stdtr(_DEGREES, -_BINS / _SCALES))
    in_bin += _STRAY * in_bin.sum(axis=-1, keepdims=True)
    in_bin /= in_bin.sum(axis=-1, keepdims=True)
    beyond = special.stdtr(_DEGREES, -_REACHES / _SCALES)
    return np.log(in_bin).reshape(-1, len(_BINS) - 1), beyond.reshape(-1, len(_REACHES))
