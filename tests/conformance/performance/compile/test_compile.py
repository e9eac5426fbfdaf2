"""`rudnn compile`: a sample of its sweep, and kernels that break each requirement."""

import os
from xml.etree import ElementTree

import pytest
import torch
import triton
import triton.language as tl

from rudnn.runtime import TARGETS, Plan, compile_only, forced_plan, launch
from rudnn_conformance._performance.compile import building
from rudnn_conformance._performance.compile.building import (
    FLAT_FIGURE,
    LOOP_FIGURE,
    WorkloadJob,
    count_variants,
    recompile_jobs,
)
from rudnn_conformance._performance.compile.command import compile_jobs, drawn_jobs
from rudnn_conformance._performance.compile.flat import flat_attention
from rudnn_conformance._performance.compile.requirements import faults_of
from rudnn_conformance._performance.compile.sass import instructions_per_product, product_loops
from rudnn_conformance._performance.workloads import benchmarks, by_name
from rudnn_conformance._performance.workloads.layers import Linear, Softmax
from rudnn_reference import attention as attention_model

pytestmark = pytest.mark.kernels

BENCHMARKS = by_name(benchmarks())
SMALL_PRODUCT = Linear(rows=512, in_features=512, out_features=512)


def failures(results):
    return [(series.case, failure.message) for series in results for failure in series.failures]


def test_the_sweep_holds_every_benchmark_for_hopper_and_the_same_probes_for_every_target():
    jobs = [job for job in compile_jobs([], list(TARGETS), "quick", 0) if isinstance(job, WorkloadJob)]
    assert {job.workload.name for job in jobs if job.is_benchmark} == set(BENCHMARKS)
    names = {target: {job.workload.name for job in jobs if job.target == target} for target in TARGETS}
    assert names["sm_80"] == names["sm_100"] == names["gfx942"] < names["sm_90"]
    dense = {name for name in BENCHMARKS if name.startswith(("attention/dense-causal", "attention/dense-full"))}
    assert names["sm_89"] == names["sm_120"] == names["sm_80"] | dense


@pytest.mark.parametrize(
    "name",
    [
        "attention/dense-causal-d128-backward/4096",
        "attention/mask-packed-d128/16384",
        "attention/bias-full-d64/1000",
        "attention_decode/paged16-batch8/32768",
        "linear/4096x4096x4096",
        "conv2d/3x3-128to128-size28-backward",
        "softmax/rows/131072",
    ],
)
def test_benchmark_shapes_meet_hoppers_requirements(name):
    assert failures(WorkloadJob(BENCHMARKS[name], "sm_90", is_benchmark=True).run()) == []


@pytest.mark.parametrize("head_size", [64, 128])
def test_the_components_cost_the_inner_loop_next_to_nothing(head_size):
    results = WorkloadJob(BENCHMARKS[f"attention/dense-causal-d{head_size}/4096"], "sm_90", is_benchmark=True).run()
    assert failures(results) == []
    assert results[0].resources.tensor_opcode == "HGMMA"
    assert results[0].figures[LOOP_FIGURE] <= 1.05 * results[0].figures[FLAT_FIGURE]


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_attention_builds_and_fits_on_the_other_targets(target):
    [series] = WorkloadJob(BENCHMARKS["attention/dense-causal-d128/4096"], target, is_benchmark=False).run()
    assert series.outcome == "passed"
    assert series.resources.tensor_instructions > 0


@pytest.mark.parametrize(
    ("target", "name"), [("sm_89", "d128"), ("sm_120", "d128"), ("sm_120", "d64-backward")], ids=str
)
def test_dense_attention_does_not_spill_on_consumer_gpus(target, name):
    results = WorkloadJob(BENCHMARKS[f"attention/dense-causal-{name}/4096"], target, is_benchmark=True).run()
    assert failures(results) == []


def test_a_spill_fails_there():
    with forced_plan(rows=64, cols=64, warps=1):
        [series] = WorkloadJob(BENCHMARKS["attention/dense-full-d64/4096"], "sm_120", is_benchmark=True).run()
    assert [failure.check for failure in series.failures] == ["spills"]


def test_a_seeded_sample_of_the_drawn_cases_builds():
    results = [job.run()[0] for job in drawn_jobs(list(TARGETS), per_suite=1, seed=0)]
    assert failures(results) == []
    assert sum(series.cases for series in results) >= len(results) >= 15


def test_registers_overwritten_in_flight_fail_even_away_from_the_benchmarks(miscompiled, monkeypatch):
    [series] = WorkloadJob(SMALL_PRODUCT, "sm_90", is_benchmark=False).run()
    monkeypatch.setattr(building, "compile_case", lambda *_: building.builds_of(SMALL_PRODUCT, "sm_90")[1])
    [drawn] = next(drawn_jobs(["sm_90"], per_suite=1, seed=0)).run()
    assert [failure.check for failure in series.failures + drawn.failures] == ["registers in flight"] * 2


@pytest.mark.parametrize("job", recompile_jobs(), ids=lambda job: job.workload.name)
def test_new_lengths_need_few_new_kernels(job):
    assert failures(job.run()) == []


def test_variants_are_told_apart():
    counts = count_variants(Softmax(rows=64, length=length) for length in (1024, 1024, 2048, 4096))
    assert counts == {"softmax_kernel": 3}


@pytest.mark.parametrize("descriptors", [False, True])
def test_the_flat_kernel_is_real_attention(descriptors):
    q, k, v = torch.randn(3, 1, 2, 128, 16, generator=torch.Generator().manual_seed(0)).half()
    out, expected = flat_attention(q, k, v, Plan(64, 32, descriptors=descriptors)), attention_model(q, k, v)["out"]
    assert ((out - expected.mid).abs() <= expected.rad).all()


@pytest.mark.parametrize(
    ("plan", "check"),
    [
        ({"rows": 128, "cols": 128, "depth": 128, "stages": 5, "warps": 8}, "fit"),
        ({"rows": 128, "cols": 256, "depth": 16, "stages": 2, "warps": 4}, "spills"),
        ({"rows": 32, "cols": 32}, "tensor cores"),
    ],
)
def test_a_bad_plan_fails(plan, check):
    with forced_plan(splits=1, **plan):
        [series] = WorkloadJob(SMALL_PRODUCT, "sm_90", is_benchmark=True).run()
    assert check in {failure.check for failure in series.failures}
    assert series.outcome == "failed"


@triton.jit
def strided_product(left, right, out, stride, steps):
    offsets = (tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]) * stride
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(left + step + offsets), tl.load(right + step + offsets), total)
    tl.store(out + offsets, total)


def test_scalar_loads_fail():
    operand = torch.empty(1, dtype=torch.bfloat16)
    with compile_only("sm_90") as builds:
        launch(strided_product, (1,), Plan(64, 64), operand, operand, torch.empty(1), 3, 5)
    assert "two-byte loads in its inner loops" in " ".join(each.message for each in faults_of(builds, SMALL_PRODUCT)[0])


def test_only_innermost_loops_with_products_count():
    lines = [
        "MOV",
        ".L_x_0:",
        "MOV",
        ".L_x_1:",
        "@!P0 BRA `(.L_x_3)",
        ".L_x_2:",
        "HGMMA.64",
        "HGMMA.64",
        "FADD",
        "FADD",
    ]
    lines += ["@P1 BRA `(.L_x_1)", "@P2 BRA `(.L_x_0)", "EXIT", ".L_x_3:", "@!P0 BRA `(.L_x_3)", "BRA `(.L_x_2)"]
    sass = "\n".join(line if line.endswith(":") else f"    /*00a0*/  {line} ;" for line in lines)
    assert product_loops(sass) == [{"BRA": 2, "HGMMA.64": 2, "FADD": 2}]
    assert instructions_per_product(sass) == 3


def test_the_command_prints_and_records_resources(command, tmp_path):
    flags = ("--target", "sm_90", "--target", "gfx942", "--junit", "junit.xml")
    result, run = command("compile", "softmax/rows-backward/4096", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "softmax_backward_kernel" in result.stdout
    assert {(series.target, series.evidence) for series in run.series} == {
        ("sm_90", "compiled"),
        ("gfx942", "compiled"),
    }
    assert all(series.resources.registers > 0 for series in run.series)
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall("testcase")) == len(run.series)


def test_an_environment_that_compiles_nothing_does_not_pass(command):
    result, run = command("compile", env=os.environ | {"TRITON_INTERPRET": "1"})
    assert (result.returncode, run) == (2, None)
    assert "TRITON_INTERPRET" in result.stderr
