"""Whole runs of code that was written for a GPU: its imports, its masked loads, and what this machine lacks."""

import dataclasses
from xml.etree import ElementTree

import pytest
import torch
import triton
import triton.language as tl

from rudnn_conformance import _operations, check
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.junit import entries_of
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._reporting.junit import write_junit

FOREIGN = RunSettings(foreign=True, precision="relaxed")
SOFTMAX = _operations.named("softmax")
ROWS = dataclasses.replace(
    SOFTMAX, strata=lambda _: [Stratum.fixed(str(length), SOFTMAX.case_type(length=length)) for length in range(2, 22)]
)
FOR_CUDA = """import torch, triton
DEVICE = triton.runtime.driver.active.get_active_torch_device()
CUDA, ZERO = torch.device("cuda"), torch.zeros((), device="cuda")
assert torch.cuda.get_device_capability() == (9, 0)

def softmax(x, dim):
    assert x.is_cuda and x.device.type == DEVICE.type
    return (x.to(CUDA) + ZERO).softmax(dim).to(DEVICE)
"""
ON_IMPORT = """import torch, triton, triton.language as tl

@triton.jit
def add_up(x):
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4), tl.arange(0, 4) < 3)))

add_up[(1,)](ones := torch.ones(3, device="cuda"))
total = ones[0].item
"""
NARROW = "--dtypes float32 --features none --layouts contiguous --no-gradients --device cpu"


def test_a_module_may_ask_about_the_gpu_on_import(rudnn, folder):
    (folder / "mine.py").write_text(FOR_CUDA)
    result = rudnn(f"check --softmax mine.py:softmax {NARROW}")
    assert result.exit_code == 0, result.output


def test_a_check_function_imports_a_spec_on_the_pretend_gpu(folder):
    (folder / "asks_on_import.py").write_text(FOR_CUDA.replace(".to(DEVICE)", ".to(DEVICE) * (x.shape[-1] < 21)"))
    report = check(ROWS, "asks_on_import.py:softmax", device="cpu")
    assert report.total().outcomes == {"passed": 19, "failed": 1}
    assert report.failures[0].suite_run.spec == "asks_on_import.py:softmax"  # so it can be replayed


def test_the_same_environment_error_in_every_case_stops_the_run_at_the_users_line(rudnn, softmax_file, folder):
    spec = softmax_file("open('calls', 'a').write('.')\nimport a_package_that_is_missing")
    result = rudnn(f"check --softmax {spec} {NARROW}")
    assert result.exit_code == 2
    assert "(at mine.py:6)\n    import a_package_that_is_missing" in result.output
    assert "as the first cases all showed" in result.output
    assert len((folder / "calls").read_text()) < 40


@pytest.mark.skipif(torch.cuda.is_available(), reason="these work beside a GPU")
@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.nn.Linear(2, 2, device="cuda"),
        lambda: torch.cuda.get_rng_state(),
        lambda: triton.runtime.driver.active.get_empty_cache_for_benchmark(),
    ],
)
def test_what_the_pretend_gpu_lacks_is_no_fault_of_the_function(use):
    verdict = judge(SOFTMAX, SOFTMAX.case_type(), FOREIGN, lambda x, dim: use())
    assert verdict.outcome == "not_run" and "test_other_peoples_code.py" in verdict.reason


def test_a_function_that_always_raises_on_its_own_fails():
    def softmax(x, dim):
        raise RuntimeError("this needs a CUDA GPU")

    assert run_suite(ROWS, FOREIGN, softmax).total().outcomes == {"failed": 20}


@pytest.mark.parametrize(("factor", "opening"), [(1, "INCOMPLETE"), (2, "FAILED")])
def test_an_environment_error_in_some_cases_neither_passes_nor_hides_a_fault(factor, opening):
    def softmax(x, dim):
        if 2 < x.shape[-1] < 21:
            import a_package_that_is_missing  # noqa: F401
        return x.softmax(dim) * (factor if x.shape[-1] == 21 else 1)

    assert run_suite(ROWS, FOREIGN, softmax).verdict().startswith(opening)


@triton.jit
def normalise(weights, out, length, FILLED_BY_HAND: tl.constexpr):
    offsets = tl.arange(0, 32)
    harmless = tl.load(weights + offsets, offsets < length)
    summed = tl.load(weights + offsets, offsets < length)
    if FILLED_BY_HAND:
        summed = tl.where(offsets < length, summed, 0.0)
    tl.store(out + offsets, harmless / tl.sum(summed), offsets < length)


def softmax_by(filled_by_hand):
    def softmax(x, dim):
        out = torch.empty_like(x)
        normalise[(1,)]((x - x.max()).exp(), out, x.shape[-1], filled_by_hand)
        return out

    return softmax


def test_a_result_that_depends_on_a_masked_load_passes_with_one_warning(tmp_path):
    report = run_suite(ROWS, FOREIGN, softmax_by(filled_by_hand=False))
    assert report.passed
    assert str(report).count("warning:") == 1
    assert "\n    summed = tl.load(" in str(report)
    (series,) = report.all_series()
    assert "summed = tl.load(" in series.notes["warnings"]
    write_junit(tmp_path / "junit.xml", entries_of(report, [], []))
    (remark,) = ElementTree.parse(tmp_path / "junit.xml").findall(".//system-out")
    assert remark.text.startswith("warning: a result depends") and "summed = tl.load(" in remark.text


def test_a_kernel_that_is_launched_on_import_gets_zeros_too(folder):
    (folder / "on_import.py").write_text(ON_IMPORT)
    assert SuiteRun("softmax", FOREIGN, "on_import.py:total", str(folder)).load_subject()() == 3


def test_masked_loads_that_reach_no_result_get_no_warning():
    report = run_suite(ROWS, FOREIGN, softmax_by(filled_by_hand=True))
    assert report.passed and "warning" not in str(report)


def test_rudnns_own_kernels_are_held_to_nan():
    verdict = judge(SOFTMAX, SOFTMAX.case_type(length=5), RunSettings(), softmax_by(filled_by_hand=False))
    assert verdict.mismatch.symptom == "not finite"


@triton.jit
def subtract_largest(x, out, length):
    offsets = tl.arange(0, 32)
    row = tl.load(x + offsets, offsets < length)
    tl.store(out + offsets, row - tl.max(row), offsets < length)


def test_a_fault_that_zeros_cause_and_nan_would_hide_fails():
    def softmax(x, dim):
        shifted = torch.empty_like(x, dtype=torch.float64)
        subtract_largest[(1,)](x.double() - 1000, shifted, x.shape[-1])
        return (shifted.exp() / shifted.exp().sum()).float()

    report = run_suite(ROWS, FOREIGN, softmax)
    assert report.failures and "\n    row = tl.load(" in str(report)
