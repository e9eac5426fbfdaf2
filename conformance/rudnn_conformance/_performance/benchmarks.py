"""The pytest module behind `rudnn bench`, which supplies the fixture and the parameters."""

from typing import Any

import pytest

from rudnn_conformance._devices.choosing import evidence_of
from rudnn_conformance._performance.bench import BenchRun
from rudnn_conformance._performance.workloads import by_name
from rudnn_conformance._performance.workloads.base import SUBJECT

_elapsed = [0.0]


def virtual_clock() -> float:
    """pytest-benchmark times the host, so times that were taken on the device are played back through this."""
    return _elapsed[0]


def _advance(seconds: float) -> None:
    _elapsed[0] += seconds


@pytest.mark.benchmark(timer=virtual_clock)
def test_speed(bench_run: BenchRun, benchmark: Any, name: str, contender: str) -> None:
    workload = by_name(bench_run.workloads)[name]
    measurement = bench_run.measurement(workload)
    if measurement is None:
        pytest.skip("there was no time or no memory for it")
    if measurement.failure and contender == SUBJECT:
        benchmark.skipped = True
        pytest.fail(measurement.failure.message, pytrace=False)
    if measurement.failure:
        pytest.skip("rudnn failed, so nothing was timed")
    if refusal := measurement.contenders[contender].refusal:
        pytest.skip(refusal)

    samples = measurement.samples[contender]
    playback = iter(samples)

    def next_round() -> tuple[tuple[float], dict[str, Any]]:
        _elapsed[0] = 0.0  # so that the difference of two readings is exactly the sample
        return (next(playback),), {}

    benchmark.group = name
    benchmark.extra_info["evidence"] = evidence_of(bench_run.device)
    benchmark.pedantic(_advance, setup=next_round, rounds=len(samples))
    if benchmark.stats.stats.data != samples:
        raise RuntimeError("pytest-benchmark stored other times than those that were measured")
    bench_run.add_timing(workload, contender, benchmark.stats.stats)


def test_counted_work(bench_run: BenchRun, name: str) -> None:
    series = bench_run.count(by_name(bench_run.counted)[name])
    if series is None:
        pytest.skip("the time limit was reached")
    for failure in series.failures:
        pytest.fail(failure.message, pytrace=False)
