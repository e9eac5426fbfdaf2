"""How products are laid out over programs: facts that a right result on a small input does not show."""

import dataclasses

import pytest
import torch
from torch.nn import functional

import rudnn
from rudnn.runtime import TARGETS, checked_interpreter, compile_only, forced_plan, planning_for

pytestmark = pytest.mark.kernels


def integers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).half()


@pytest.mark.parametrize("splits", [1, 2])
def test_a_persistent_program_takes_many_tiles(splits):
    tiny_gpu = dataclasses.replace(TARGETS["sm_90"], multiprocessors=3, shared_memory=3000)
    tensors = integers(150, 32), integers(24, 32), integers(24)
    with planning_for(tiny_gpu), forced_plan(rows=16, cols=16, depth=16, stages=2, splits=splits):
        with compile_only(tiny_gpu, dry_run=True) as builds:
            rudnn.linear(*tensors)
        assert builds[0].grid == (3,)
        assert torch.equal(rudnn.linear(*tensors), functional.linear(*tensors))


def test_a_strided_convolutions_input_gradient_multiplies_no_zeros():
    images, weight = integers(1, 16, 16, 16).requires_grad_(), integers(16, 16, 3, 3)
    with checked_interpreter() as forward:
        output = rudnn.conv2d(images, weight, stride=2, padding=1)
    with forced_plan(depth=16), checked_interpreter() as backward:
        output.backward(torch.ones_like(output))
    assert backward.flops == 2 * output.numel() * weight[0].numel() <= forward.flops


def test_a_softmax_row_that_fits_is_read_once():
    x = torch.randn(2, 32768, generator=torch.Generator().manual_seed(0)).bfloat16()
    with checked_interpreter() as work:
        rudnn.softmax(x)
    assert work.loaded_bytes == work.stored_bytes == x.nbytes


@pytest.mark.parametrize("with_bias", [True, False])
def test_a_large_product_is_pipelined_on_hopper(with_bias):
    matrix = torch.empty(4096, 4096, dtype=torch.bfloat16)
    with compile_only("sm_90") as builds:
        rudnn.linear(matrix, matrix, matrix[0] if with_bias else None)
    (build,) = builds
    assert build.resources.count("UTMALDG") == 2 * build.plan.stages  # both operands, for every stage


def variants_of(calls):
    with compile_only("sm_90", dry_run=True) as builds:
        for function, *shapes in calls:
            function(*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes))
    return {build.variant for build in builds}


@pytest.mark.parametrize(("depth", "kernels"), [(64, 1), (4096, 2)])
def test_sizes_that_share_a_plan_share_their_kernels(depth, kernels):
    calls = [(rudnn.linear, (rows, depth), (cols, depth)) for rows in (1, 7, 16) for cols in (24, 32)]
    assert len(variants_of(calls)) == kernels


def test_pointwise_convolutions_share_a_kernel_whatever_their_channels():
    calls = [(rudnn.conv2d, (2, channels, 7, 7), (channels, channels, 1, 1)) for channels in (40, 48, 56)]
    assert len(variants_of(calls)) == 1
