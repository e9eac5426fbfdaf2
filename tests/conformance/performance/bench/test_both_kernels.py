"""A Hopper benchmark runs and checks both forward kernels. Here the emulator stands in for the GPU."""

import dataclasses

import pytest

from rudnn._ops.attention import forward, hopper
from rudnn_conformance._devices.emulator import emulating
from rudnn_conformance._performance.bench.measuring import measure
from rudnn_conformance._performance.workloads import benchmarks, by_name

pytestmark = pytest.mark.kernels

TINY = dataclasses.replace(by_name(benchmarks())["attention/hopper2-causal-d64/4096"], batch=1, heads=1, length=40)


def measured():
    with emulating("sm_90", assemble=False):
        return measure(TINY, "cpu", TINY.peers().keys() - {"plain"}, effort=1, seed=0)


def test_both_are_timed():
    measurement = measured()
    assert measurement.failure is None
    assert measurement.samples.keys() == {"rudnn", "plain"}
    assert measurement.plans["attention_forward"].warp_groups == 2


@pytest.mark.parametrize("host_code", [hopper, forward], ids=["hopper", "plain"])
def test_either_fails_the_workload_by_writing_nothing(monkeypatch, host_code):
    monkeypatch.setattr(host_code, "launch", lambda *_, **__: None)
    measurement = measured()
    assert measurement.failure.message.startswith("the plain kernel") == (host_code is forward)
    assert not measurement.samples
