"""The component suites pass on the real components, notice broken ones, and have probes that a GPU can build."""

import pytest
import triton
import triton.language as tl

from rudnn import components
from rudnn.components._matrix import MatrixView
from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches, drawn_cases
from rudnn_conformance._judging.judge import compile_case, judge

pytestmark = pytest.mark.kernels
SETTINGS = RunSettings(seed=1)


@pytest.mark.parametrize("suite", _operations.select(["components"]), ids=lambda suite: suite.name)
def test_the_components_conform(suite):
    verdicts = {case: judge(suite, case, SETTINGS) for case in drawn_cases(suite, SETTINGS)}
    assert len(verdicts) > 20
    assert {str(case): verdict.mismatch for case, verdict in verdicts.items() if verdict.outcome != "passed"} == {}


@pytest.mark.parametrize(
    ("name", "stratum"),
    [
        ("layout", "split_rows, 6 lanes"),
        ("mask", "causal and data, split_rows layout"),
        ("mask", "data in a column-major StridedTile"),
        ("strided", "swizzle 64, column-major, 8-byte vectors"),
        ("views", "vectors of a TensorOutput"),
        ("views", "packed tiles, with a descriptor"),
        ("views", "paged tiles"),
        ("bias", "float32 staged as bfloat16"),
        ("tile", "rows of normal bfloat16"),
        ("tile", "INTERLEAVED product of normal float16"),
        ("tile", "copy from float32 to float16"),
        ("tile_softmax", "mask hides front"),
    ],
)
def test_a_probe_builds_for_a_gpu(name, stratum):
    suite = _operations.named(name)
    (batch,) = (batch for batch in draw_batches(suite, SETTINGS) if batch.stratum.name == stratum)
    builds = compile_case(suite, batch.draws[0].case, SETTINGS, "sm_90")
    assert builds
    assert all(build.resources.registers > 0 for build in builds)


@triton.jit
def keeps_the_old_data(self, tile):
    return self


@triton.jit
def ignores_the_lane(self, local_pos, lane=0):
    return local_pos[0], local_pos[1]


@triton.jit
def never_swizzles(self, major, minor):
    return self.start + tl.cast(major, tl.int64) * self.stride + minor


@triton.jit
def cuts_no_columns(self, first, count=None):
    return self


@triton.jit
def does_not_cast_the_scale(self, scale):
    return self.rowwise_scale(scale)


@triton.jit
def never_rescales(self, maximum):
    return maximum.replace(values=tl.full(maximum.values.shape, 1, tl.float32))


@pytest.mark.parametrize(
    ("name", "component", "method", "broken"),
    [
        ("mask", components.MaterializedTileMask, "update_tile", keeps_the_old_data),
        ("layout", components.MaskLayout, "absolute_pos", ignores_the_lane),
        ("strided", components.StridedTile, "vector_index", never_swizzles),
        ("views", MatrixView, "cut_cols", cuts_no_columns),
        ("bias", MatrixView, "cut_cols", cuts_no_columns),
        ("tile", components.Tile, "scale_mul", does_not_cast_the_scale),
        ("tile_softmax", components.SoftmaxState, "rescale", never_rescales),
    ],
)
def test_a_broken_component_fails_a_comparison(monkeypatch, name, component, method, broken):
    monkeypatch.setattr(component, method, broken)
    suite = _operations.named(name)
    mismatches = (judge(suite, case, SETTINGS).mismatch for case in drawn_cases(suite, SETTINGS))
    assert next(filter(None, mismatches)).check in ("exact", "bound")
