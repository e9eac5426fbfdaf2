"""Measured speed against a workload's targets."""

from collections.abc import Sequence

from rudnn_conformance._performance.workloads.base import SpeedTarget, Workload
from rudnn_conformance.history import Series

FIRST_TARGET, GOAL = "first target", "goal"
NOT_RUN = "not run: --flex includes it"


def speed_ratio(series: Series, peers: Sequence[str]) -> float | None:
    """rudnn's speed as a multiple of the fastest of these peers; None if none of them was timed."""
    medians = [peer.timing.median for name, peer in series.peers.items() if name in peers and peer.timing]
    return min(medians) / series.timing.median if medians and series.timing else None


def standing(workload: Workload, series: Series) -> tuple[dict[str, float], dict[str, str]]:
    """For the record: the share reached of the hardest part of each level, and every part in words.

    A level that lacks a peer's timing gets a share only if it is missed already: the absent peer may be the fastest.
    """
    figures, notes = {}, {}
    left_out = {name for name, peer in series.peers.items() if peer.refusal == NOT_RUN}
    for level, targets in ((FIRST_TARGET, workload.first_targets), (GOAL, workload.goals)):
        ratios = {target: speed_ratio(series, target.peers) for target in targets}
        shares = [ratio / target.ratio for target, ratio in ratios.items() if ratio is not None]
        is_whole = len(shares) == len(targets) and not any(left_out & {*target.peers} for target in targets)
        if shares and (is_whole or min(shares) < 1):
            figures[f"share of {level}"] = min(shares)
        if targets:
            notes[level] = "; ".join(_in_words(target, ratio) for target, ratio in ratios.items())
    return figures, notes


def _in_words(target: SpeedTarget, ratio: float | None) -> str:
    if ratio is None:
        return f"{target}: not timed"
    return f"{target}: {'met' if ratio >= target.ratio else 'missed'} at {ratio:.3g}×"
