"""Kernels in Triton, compiled and emulated, against torch."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from rudnn_conformance._devices.emulator import KernelFaultError, NotEmulatedError, emulating

pytestmark = pytest.mark.kernels
both_targets = pytest.mark.parametrize("target", ["sm_80", "sm_90"])


@triton.jit
def product(a, b, c, size: tl.constexpr, depth: tl.constexpr, turned: tl.constexpr):
    rows, inner = tl.arange(0, size), tl.arange(0, 32)
    total = tl.zeros((size, size), c.dtype.element_ty)
    for start in range(0, depth, 32):
        k = start + inner
        if turned:
            left, right = (
                tl.load(a + k[None, :] * size + rows[:, None]),
                tl.load(b + rows[None, :] * depth + k[:, None]),
            )
        else:
            left, right = (
                tl.load(a + rows[:, None] * depth + k[None, :]),
                tl.load(b + k[:, None] * size + rows[None, :]),
            )
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * size + rows[None, :], total)


@pytest.mark.parametrize(
    ("target", "size", "dtype", "result", "turned"),
    [
        *(
            (target, 64, *types)
            for target in ("sm_80", "sm_90")
            for types in [
                (torch.bfloat16, torch.float32, True),
                (torch.float16, torch.float32, False),
                (torch.float16, torch.float16, False),
                (torch.float32, torch.float32, False),
                (torch.int8, torch.int32, True),
            ]
        ),
        ("sm_90", 64, torch.float8_e4m3fn, torch.float32, False),
        ("sm_90", 64, torch.float8_e5m2, torch.float32, True),
        ("sm_90", 32, torch.float8_e4m3fn, torch.float32, True),
        ("sm_90", 32, torch.float64, torch.float64, False),
    ],
)
def test_a_pipelined_product_of_small_integers_is_exact(target, size, dtype, result, turned):
    a, b = torch.randint(-3, 4, (2, size, 128), generator=torch.Generator().manual_seed(0)).double()
    c = torch.zeros(size, size, dtype=result)
    stored = (a.T, b) if turned else (a, b.T)
    with emulating(target, assemble=False):
        kernel = product[(1,)](*(x.contiguous().to(dtype) for x in stored), c, size, 128, turned)
    assert ("wgmma" if (target, size) == ("sm_90", 64) else "mma.sync") in kernel.asm["ptx"]
    assert torch.equal(c.double(), a @ b.T)


@triton.jit
def functions(x, n, out, whole, divisor):
    i = tl.arange(0, 256)
    v, k = tl.load(x + i), tl.load(n + i)
    floats = (tl.cumsum(v, 0), tl.sort(v), tl.sin(v * 1e6), tl.log(v), tl.erf(v), tl.rsqrt(v), libdevice.tanh(v))
    floats += (libdevice.pow(v, v), tl.gather(v, k, 0), tl.exp(v.to(tl.float64)).to(tl.float32), v % 0.25)
    for row in tl.static_range(len(floats)):
        tl.store(out + row * 256 + i, floats[row])
    integers = (tl.histogram(k, 256), (k - 100) // divisor, (k - 100) % divisor, tl.argmax(v, 0) + 0 * k)
    for row in tl.static_range(len(integers)):
        tl.store(whole + row * 256 + i, integers[row])


@both_targets
def test_scans_sorts_and_libdevice_agree_with_torch(target):
    generator = torch.Generator().manual_seed(0)
    x, n = torch.rand(256, generator=generator) * 3, torch.randint(256, (256,), generator=generator, dtype=torch.int32)
    out, whole = torch.zeros(11, 256), torch.zeros(4, 256, dtype=torch.int32)
    with emulating(target, assemble=False):
        functions[(1,)](x, n, out, whole, 7)
    v = x.double()
    expected = [v.cumsum(0), v.sort().values, (x * 1e6).double().sin(), v.log(), v.erf(), v.rsqrt(), v.tanh(), v**v]
    torch.testing.assert_close(out.double(), torch.stack([*expected, v[n], v.exp(), v % 0.25]), rtol=1e-6, atol=1e-7)
    quotient = (n - 100).div(7, rounding_mode="trunc")
    expected = [n.bincount(minlength=256), quotient, (n - 100).fmod(7), x.argmax().expand(256)]
    assert torch.equal(whole.long(), torch.stack(expected))


@triton.jit
def gather_up(x, sums, halves, largest, lock, count):
    i = tl.arange(0, 128)
    v = tl.load(x + tl.program_id(0) * 128 + i)
    tl.atomic_add(sums + i % 4, v)
    tl.atomic_add(halves + i, v.to(tl.float16))
    tl.atomic_max(largest + i, v)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(count + i, tl.load(count + i) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@both_targets
def test_atomics_and_a_lock(target):
    x = torch.randint(-9, 9, (5, 128), generator=torch.Generator().manual_seed(0)).float()
    sums, halves, largest = torch.zeros(4), torch.zeros(128).half(), torch.full((128,), -99.0)
    lock, count = torch.zeros(1, dtype=torch.int32), torch.zeros(128)
    with emulating(target, assemble=False):
        gather_up[(5,)](x, sums, halves, largest, lock, count, num_warps=8)
    assert torch.equal(sums, x.view(-1, 4).sum(0))
    assert torch.equal(halves.float(), x.sum(0))
    assert torch.equal(largest, x.amax(0))
    assert count.tolist() == [5] * 128


@triton.jit
def through_descriptors(x, out, rows, column):
    made = tl.make_tensor_descriptor(x, [rows, 24], [32, 1], [16, 32])
    tile = made.load([8, column])
    out.store([0, 0], tile)
    out.atomic_add([16, 0], tile)


@both_targets
def test_descriptors_made_on_either_side_pad_and_clip(target):
    x, out = torch.arange(20 * 32.0).view(20, 32), torch.ones(40, 32)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    with emulating(target, assemble=False):
        through_descriptors[(1,)](x, TensorDescriptor.from_tensor(out[:24], [16, 32]), 20, 4)
    tile = torch.nn.functional.pad(x[8:, 4:24], (0, 12, 0, 4))
    assert torch.equal(out, torch.cat([tile, tile[:8] + 1, torch.ones(16, 32)]))


@pytest.mark.parametrize(("rows", "column", "told"), [(21, 0, "offset 640 of `x`"), (20, 1, "misaligned")])
def test_a_wrong_descriptor_is_a_fault(rows, column, told):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
    with emulating("sm_90", assemble=False), pytest.raises(KernelFaultError, match=told) as caught:
        through_descriptors[(1,)](
            torch.ones(20, 32), TensorDescriptor.from_tensor(torch.ones(40, 32), [16, 32]), rows, column
        )
    assert source_of(caught.value) == "tile = made.load([8, column])"


@triton.jit
def copy_row(x, out, start, promise: tl.constexpr):
    i = start + tl.arange(0, 512)
    i = tl.multiple_of(i, promise)
    row = tl.load(x + i)
    tl.device_assert(tl.min(row) >= 0, "negative")
    tl.store(out + tl.arange(0, 512), row)


def source_of(fault):
    file, line = next(place for place in fault.statement.lines if place[0] == __file__)
    return inspect.linecache.getline(file, line).strip()


@both_targets
@pytest.mark.parametrize(
    ("x", "start", "promise", "told"),
    [
        (torch.ones(1024), 3, 16, "misaligned address: a load that needs a multiple of 16 bytes"),
        (torch.ones(1024)[:514], 3, 1, "offset 514 of `x` is not one of its elements"),
        (torch.ones(4, 256)[:, :254], 16, 16, "offset 254 of `x` is not one of its elements"),  # within a vector
    ],
)
def test_a_bad_address_names_its_line(target, x, start, promise, told):
    with emulating(target, assemble=False) as emulation, pytest.raises(KernelFaultError, match=told) as caught:
        copy_row[(1,)](x, torch.empty(512), start, promise)
    assert source_of(caught.value) == "row = tl.load(x + i)"
    assert emulation.trouble is caught.value


def test_a_device_assertion_fails():
    with emulating("sm_90", assemble=False), pytest.raises(KernelFaultError, match="assertion fails: negative"):
        copy_row[(1,)](-torch.ones(512), torch.empty(512), 0, 1, debug=True)


@triton.jit
def assembled(x, code: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(x + i, tl.inline_asm_elementwise(code, "=r,r", [tl.load(x + i)], tl.int32, True, 1))


def test_inline_assembly_runs_unless_it_is_unknown_or_invalid():
    x = torch.arange(128, dtype=torch.int32)
    with emulating("sm_80"):
        assembled[(1,)](x, "{ .reg .b32 t;\n shl.b32 t, $1, 1;\n add.s32 $0, t, $1; }")
        assert x.tolist() == list(range(0, 384, 3))
        with pytest.raises(NotEmulatedError, match="dp4a"):
            assembled[(1,)](x, "dp4a.s32.s32 $0, $1, $1, $1;")
        with pytest.raises(triton.runtime.errors.PTXASError, match="sm_90"):
            assembled[(1,)](x, "add.bf16x2 $0, $1, $1;")


def test_a_build_without_ptxas_is_never_served_to_a_real_launch():
    x = torch.arange(128, dtype=torch.int32)
    binaries = []
    for assemble in (False, True):
        with emulating("sm_90", assemble=assemble):
            binaries.append(assembled[(1,)](x, "neg.s32 $0, $1;").asm["cubin"][:4])
    assert binaries == [b"", b"\x7fELF"]


def test_too_much_shared_memory_is_refused_as_on_a_gpu():
    a, c = torch.zeros(64, 1024), torch.zeros(64, 64)
    with emulating("sm_80", assemble=False), pytest.raises(triton.OutOfResources, match="166912"):
        product[(1,)](a, a, c, 64, 1024, False, num_stages=13)


@triton.jit
def store_tile(out, row):
    out.store([row, 0], tl.zeros((16, 32), tl.float32))


def test_tma_cannot_store_at_a_negative_offset():
    with emulating("sm_90", assemble=False), pytest.raises(KernelFaultError, match=r"negative offset \[-3, 0\]"):
        store_tile[(1,)](TensorDescriptor.from_tensor(torch.ones(40, 32), [16, 32]), -3)


@triton.jit(noinline=True)
def sum_and_power(a, b):
    return a + b, libdevice.pow(a, b)


@triton.jit
def calls(x, out):
    i = tl.arange(0, 256)
    total, power = sum_and_power(tl.load(x + 2), tl.load(x + 4))
    total, power = sum_and_power(total, power)
    tl.store(out + i, tl.sin(tl.load(x + i)))  # only the lanes with a large angle make a call
    tl.store(out + 256 + i, total + power)


@both_targets
def test_functions_that_are_not_inlined(target):
    x, out = torch.arange(256.0).double() / 2, torch.zeros(2, 256).double()
    x[1::6] *= 1e15
    with emulating(target, assemble=False):
        kernel = calls[(1,)](x, out)
    assert kernel.asm["ptx"].count("call.uni") >= 4
    torch.testing.assert_close(out, torch.stack([x.sin(), torch.full_like(x, 7)]), rtol=0, atol=1e-15)


@triton.jit
def add_listed(table, out, count):
    i = tl.arange(0, 128)
    pointers = tl.load(table + i % 2).to(tl.pointer_type(tl.float32))
    tl.store(out + i, tl.load(pointers + i // 2, i // 2 < count, 0))


def test_pointers_from_a_table_are_held_to_the_tensors_that_it_lists():
    a, b, out = torch.arange(64.0), torch.arange(40.0) + 100, torch.zeros(64, 2)
    table = torch.tensor([a.data_ptr(), b.data_ptr()])
    with emulating("sm_80", assemble=False):
        add_listed[(1,)](table, out, 40)
        assert torch.equal(out[:40], torch.stack([a[:40], b], 1))
        with pytest.raises(NotEmulatedError, match="pointers into no tensor"):
            add_listed[(1,)](table, out, 41)
