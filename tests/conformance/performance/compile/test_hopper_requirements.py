"""What `rudnn compile` asks of the warp-specialised kernel, and edits to that kernel which break each demand."""

import dataclasses

import pytest

from rudnn_conformance._performance.compile import building
from rudnn_conformance._performance.compile.building import WorkloadJob
from rudnn_conformance._performance.workloads import benchmarks, by_name

pytestmark = pytest.mark.kernels

BENCHMARKS = by_name(benchmarks())
CAUSAL = BENCHMARKS["attention/hopper2-causal-d128/4096"]


def checks_failed(workload):
    [series] = WorkloadJob(workload, "sm_90", is_benchmark=False).run()
    assert series.case.endswith("attention_forward_hopper")
    return {failure.check for failure in series.failures}


@pytest.mark.parametrize("name", ["hopper2-causal-d128", "hopper3-causal-d64"])
def test_the_kernel_meets_them(name):
    assert checks_failed(BENCHMARKS[f"attention/{name}/4096"]) == set()


@pytest.mark.parametrize(
    ("check", "changes"),
    [
        ("spills", [("[232, 40]", "[168, 168]")]),
        # The source still does the softmax between the waits. It is ptxas that moves the second.
        ("overlap", [("rings.values.wait(turn)\n                summed", "summed")]),
        # Touching a result in flight makes ptxas wait for every product.
        ("tensor cores", [("warpgroup_mma_wait(1, ", "warpgroup_mma_wait(2, ")]),
    ],
)
def test_an_edit_that_breaks_one_fails(edit_hopper_kernel, monkeypatch, check, changes):
    monkeypatch.setattr(building, "_seen", {})
    edit_hopper_kernel(*changes)
    assert check in checks_failed(CAUSAL)


def test_a_workload_that_misses_the_kernel_does_not_pass():
    with pytest.raises(RuntimeError, match="did not reach"):
        checks_failed(dataclasses.replace(CAUSAL, head_size=16))
