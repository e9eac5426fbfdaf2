"""A pytest module that plays measured times back through pytest-benchmark. See benchmark_json.py, which runs it."""

import json
import os
from pathlib import Path
from typing import Any

import pytest

_MEASURED = json.loads(Path(os.environ["RUDNN_MEASURED"]).read_text())
_SAMPLES = _MEASURED["samples"]  # by workload, then by contender
_elapsed = [0.0]


def virtual_clock() -> float:
    """pytest-benchmark times the host, so times that were taken on the device are played back through this."""
    return _elapsed[0]


def _advance(seconds: float) -> None:
    _elapsed[0] += seconds


@pytest.mark.benchmark(timer=virtual_clock)
@pytest.mark.parametrize(("name", "contender"), [(name, each) for name in _SAMPLES for each in _SAMPLES[name]])
def test_speed(benchmark: Any, name: str, contender: str) -> None:
    samples = _SAMPLES[name][contender]
    playback = iter(samples)

    def next_round() -> tuple[tuple[float], dict[str, Any]]:
        _elapsed[0] = 0.0  # so that the difference of two readings is exactly the sample
        return (next(playback),), {}

    benchmark.group = name
    benchmark.fullname = f"{_MEASURED['module']}::{benchmark.name}"
    benchmark.extra_info["evidence"] = _MEASURED["evidence"]
    benchmark.pedantic(_advance, setup=next_round, rounds=len(samples))
    if benchmark.stats.stats.data != samples:
        raise RuntimeError("pytest-benchmark stored other times than those that were measured")
