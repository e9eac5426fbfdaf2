"""A warp-specialised product in Gluon: one warp loads by TMA, and a warp group multiplies."""

import linecache

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rudnn_conformance._devices.emulator import KernelFaultError, emulating

pytestmark = pytest.mark.kernels


@gluon.jit
def feed(a, b, tiles, filled, emptied, steps, fault: gl.constexpr):
    for step in range(steps):
        stage = step % 2
        if fault != "no wait for room":
            mbarrier.wait(emptied.index(stage), (step // 2 + 1) % 2)
        mbarrier.expect(filled.index(stage), 2 * a.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [0, step * 64], filled.index(stage), tiles.index(stage))
        tma.async_copy_global_to_shared(b, [step * 64, 0], filled.index(stage), tiles.index(2 + stage))


@gluon.jit
def multiply(out, tiles, filled, emptied, steps, fault: gl.constexpr):
    total = gl.zeros([64, 64], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
    for step in range(steps):
        stage = step % 2
        if fault != "no wait for data":
            mbarrier.wait(filled.index(stage), step // 2 % 2)
        pending = hopper.warpgroup_mma(tiles.index(stage), tiles.index(2 + stage), total, is_async=True)
        if fault == "released early":
            mbarrier.arrive(emptied.index(stage))
        total = hopper.warpgroup_mma_wait(1 if fault == "result not waited for" else 0, deps=[pending]) * 2
        if fault != "released early" and fault != "never released":
            mbarrier.arrive(emptied.index(stage))
    tiles.index(4).store(total.to(gl.float16))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(out, [0, 0], tiles.index(4))
    if fault != "store not waited for":
        tma.store_wait(0)
    tiles.index(4).store(gl.zeros_like(total).to(gl.float16))


@gluon.jit
def specialised(a, b, out, steps, fault: gl.constexpr):
    tiles = gl.allocate_shared_memory(gl.float16, [5, 64, 64], a.layout)
    filled = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=1)
    gl.warp_specialize(
        [
            (multiply, (out, tiles, filled, emptied, steps, fault)),
            (feed, (a, b, tiles, filled, emptied, steps, fault)),
        ],
        [1],
        [24],
    )


def run(fault, seed, swizzle=128):
    a, b = torch.randint(-1, 2, (2, 64, 256), generator=torch.Generator().manual_seed(0)).half()
    b, out = b.T.contiguous(), torch.zeros(64, 64).half()
    descriptors = [
        TensorDescriptor.from_tensor(x, [64, 64], gl.NVMMASharedLayout(swizzle, 16, rank=2)) for x in (a, b, out)
    ]
    with emulating("sm_90", seed=seed, assemble=False):
        specialised[(1,)](*descriptors, 4, fault)
    return out, (a.float() * torch.tensor([16, 8, 4, 2]).repeat_interleave(64)) @ b.float()


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_it_is_right_in_any_order_of_warp_groups(swizzle):
    for seed in range(4):
        got, expected = run("", seed, swizzle)
        assert torch.equal(got.float(), expected)


@pytest.mark.parametrize(
    ("fault", "kinds", "sources"),
    [
        ("never released", {"deadlock"}, ["mbarrier.wait(filled"]),
        (
            "no wait for data",
            {"wait", "deadlock"},
            ["pending = ", "mbarrier.wait(emptied", "tma.async_copy_global_to_shared("],
        ),
        ("no wait for room", {"wait"}, ["tma.async_copy_global_to_shared("]),
        ("released early", {"wait"}, ["tma.async_copy_global_to_shared("]),
        ("result not waited for", {"wait"}, ["total = hopper.warpgroup_mma_wait("]),
        ("store not waited for", {"wait"}, ["tiles.index(4).store(gl.zeros_like"]),
    ],
)
def test_a_seeded_fault_is_found_in_any_order_and_names_its_line(fault, kinds, sources):
    for seed in range(4):
        with pytest.raises(KernelFaultError) as caught:
            run(fault, seed)
        assert caught.value.kind in kinds, str(caught.value)
        assert linecache.getline(*caught.value.statement.lines[0]).strip().startswith(tuple(sources)), str(caught.value)


def test_a_missing_proxy_fence_is_found(compiler_drops):
    compiler_drops("fence.proxy.async")  # Gluon adds one that the source lacks
    with pytest.raises(KernelFaultError, match=r"no fence\.proxy\.async"):
        run("", 0)
