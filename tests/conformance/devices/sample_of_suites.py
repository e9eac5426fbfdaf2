"""`make test-emulated`: one in 14 of the quick profile's cases, for each GPU. `make test` has no time for it."""

import pytest
import triton

from rudnn_conformance._cases.settings import EMULATED, RunSettings
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.verdict import NOT_EMULATED
from rudnn_conformance._performance.make_gpu.sampling import all_cases, sample_of

CASES = [drawn for drawn in all_cases(RunSettings(device="sm_90")) if not drawn.batch.stratum.huge]
MINOR_VERSION = int(triton.__version__.split(".")[1])


@pytest.mark.parametrize(
    ("device", "drawn"),
    [
        pytest.param(device, drawn, id=f"{device}/{drawn.batch.name}")
        for number, device in enumerate(EMULATED)
        for drawn in sample_of(CASES, 14, seed=2 * MINOR_VERSION + number)
    ],
)
def test_the_compiled_kernels_conform(device, drawn):
    verdict = judge(drawn.batch.suite, drawn.case, RunSettings(device=device))
    if verdict.outcome == "not_run" and not verdict.reason.startswith(NOT_EMULATED):
        pytest.skip(verdict.reason)
    assert verdict.outcome == "passed", f"{verdict.mismatch or verdict.reason}\ncase: {drawn.case}"
