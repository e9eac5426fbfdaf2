"""GPUs that are too old, and Blackwell's driver."""

import pytest
import torch
from torch.nn import functional

import rudnn
from rudnn.components import TensorQuery
from rudnn.runtime import TARGETS, compile_only, planning_for
from rudnn_conformance import _operations
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.components.views.case import ViewCase

pytestmark = pytest.mark.kernels


def halves(*shape):
    return torch.empty(shape, dtype=torch.float16)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("tensor", "is_at_risk"),
    [
        (halves(4, 32, 64), False),
        (halves(32, 4, 64).transpose(0, 1), False),
        (halves(32, 64).expand(4, 32, 64), False),
        (halves(4, 32, 64)[..., :32], True),
        (halves(4, 32, 64)[:, :16], True),
        (halves(512).as_strided((8, 64), (32, 1)), True),
        (halves(1024, 64)[:, :56], True),  # ends 16 bytes short of 128 KiB
        (halves(1025, 64)[:, :56], False),
    ],
)
def test_blackwell_gets_no_descriptor_of_a_small_tensor_that_is_not_dense(target, tensor, is_at_risk):
    with planning_for(target):
        refused = TensorQuery.tensor_map(tensor, 16, 16) is None
    assert refused == (is_at_risk and target in ("sm_100", "sm_120"))


def test_such_tensors_are_loaded_by_pointer_beside_others_by_descriptor():
    x, weight = torch.randint(-3, 4, (2, 64, 128), generator=torch.Generator().manual_seed(0)).half()[..., :64]
    weight = weight.contiguous()
    with planning_for("sm_100"):
        assert torch.equal(rudnn.linear(x, weight), functional.linear(x, weight))
    with compile_only("sm_100") as builds:
        rudnn.linear(x, weight)
        rudnn.linear(x.contiguous(), weight)
    mixed, dense = (build.resources.count("UTMALDG") for build in builds)
    assert 0 < mixed < dense


def test_the_views_suite_expects_that():
    gapped = ViewCase(seed=0, dtype="float16", shape=(2, 3, 16), layout=Layout(gaps=(0, 0, 8)))
    with planning_for("sm_100"):
        assert judge(_operations.named("views"), gapped, RunSettings()).outcome == "passed"
