"""The estimate of how long the check takes in `make gpu`."""

import math
import subprocess
import sys
from collections import Counter

import pytest

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._performance.make_gpu import check_time


@pytest.fixture(scope="module")
def batches():
    return draw_batches(_operations.named("bias"), RunSettings(device="cuda"))


def test_a_sample_is_scaled_up_kernel_by_kernel_and_a_missed_kernel_counts_as_the_slowest():
    timed = [[("slow", 4.0), ("quick", 1.0)], [("slow", 2.0)]]
    seconds, error = check_time.extrapolate(Counter(slow=10, quick=100, missed=2), timed, cases=10)
    assert seconds == {"slow": 30, "quick": 100, "missed": 6}
    assert error == pytest.approx(10 * math.sqrt(1 - 2 / 10))  # the cases' residuals are 1 and -1


def test_the_time_of_a_child_such_as_ptxas_counts():
    started = check_time.cpu_seconds()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert check_time.cpu_seconds() - started > 0.15


def test_a_variant_counts_once_however_many_cases_need_it(batches):
    work = check_time.work_of(batches * 2)
    assert work[0].kernels and not any(each.kernels for each in work[len(work) // 2 :])


def test_every_case_is_in_one_of_the_samples(batches):
    work = check_time.work_of(batches)
    samples = [check_time.sample_of(work, 2, seed) for seed in range(20)]
    assert {each.case for sample in samples for each in sample} == {each.case for each in work}
    assert all(abs(len(sample) - len(work) / 2) < 1 for sample in samples)


# In a process of its own, since this one may hold the kernel already.
SCRIPT = """
from rudnn_conformance import _operations
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._performance.make_gpu.check_time import compile_seconds, work_of

work = work_of(draw_batches(_operations.named("bias"), RunSettings())[:1])
[[(kernel, seconds)]] = compile_seconds(work[:1])
assert kernel == "_probe" and seconds > 0
"""


@pytest.mark.kernels
def test_the_sample_is_compiled_apart_from_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert not list(tmp_path.rglob("*.cubin"))
