"""The model that a suite names is the one that its check uses."""

from dataclasses import replace

import pytest

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.judge import judge

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("suite", _operations.select(list(_operations.REGISTERED)), ids=lambda suite: suite.name)
def test_the_kernel_fails_against_another_model(suite):
    def doubled(*arguments, **options):
        return {name: ball * 2.0 for name, ball in suite.model(*arguments, **options).items()}

    case = suite.case_type()
    assert judge(suite, case, RunSettings()).outcome == "passed"
    assert judge(replace(suite, model=doubled), case, RunSettings(), explain=False).outcome == "failed"
