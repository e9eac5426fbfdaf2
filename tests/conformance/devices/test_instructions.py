"""Instructions against answers that were worked out from the PTX manual."""

import re
import subprocess

import pytest
import torch
import triton

from rudnn_conformance._devices.emulator import NotEmulatedError, launching

# The result goes to %p0, %rs0, %r0 or %rd0. Operands hold these to begin with:
PRELUDE = (
    "mov.b16 %rs1, 0x3C00; mov.b16 %rs2, 0x80F0; mov.b32 %r1, 0x3C00C000; mov.b32 %r2, 0x40004200; mov.b32 %r3, 33;"
)
ANSWERS = {
    "add.s32 %r0, 0x7FFFFFFF, 1;": 0x80000000,
    "sub.s16 %rs0, 1, 2;": 0xFFFF,
    "add.s16x2 %r0, %r1, %r1;": 0x78008000,
    "mul.lo.s32 %r0, 65537, 65537;": 0x20001,
    "mul.hi.s32 %r0, -2, 3;": 0xFFFFFFFF,
    "mul.hi.u32 %r0, -2, 3;": 2,
    "mul.hi.u64 %rd0, -1, 0x1000000000000003;": 0x1000000000000002,
    "mul.hi.s64 %rd0, -1, 5;": 2**64 - 1,
    "mul.wide.s32 %rd0, -65536, 65536;": 2**64 - 2**32,
    "mad.wide.u32 %rd0, -1, 2, 3;": 2**33 + 1,
    "mad.lo.s32 %r0, -3, 5, 1;": 2**32 - 14,
    "div.s32 %r0, -7, 2;": 2**32 - 3,
    "rem.s32 %r0, -7, 2;": 2**32 - 1,
    "div.u32 %r0, -7, 2;": 2**31 - 4,
    "rem.s64 %rd0, 7, -4;": 3,
    "min.s32 %r0, -1, 1;": 2**32 - 1,
    "min.u32 %r0, -1, 1;": 1,
    "min.relu.s32 %r0, -1, 1;": 0,
    "min.relu.s32 %r0, 3, 2;": 2,
    "max.s64 %rd0, -1, 1;": 1,
    "abs.s32 %r0, -5;": 5,
    "neg.s32 %r0, 5;": 2**32 - 5,
    "add.cc.u32 %r4, -1, 1; addc.u32 %r0, 5, 5;": 11,
    "sub.cc.u32 %r4, 0, 1; subc.u32 %r0, 5, 1;": 3,
    "mad.lo.cc.u32 %r4, -1, 2, 2; madc.hi.u32 %r0, -1, 2, 0;": 2,
    "and.b32 %r0, 12, 10;": 8,
    "or.b32 %r0, 12, 10;": 14,
    "xor.b64 %rd0, 12, 10;": 6,
    "not.b16 %rs0, 1;": 0xFFFE,
    "lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xE8;": 0xE8,
    "shl.b32 %r0, 3, 31;": 2**31,
    "shl.b32 %r0, 3, %r3;": 0,
    "shr.s32 %r0, -8, %r3;": 2**32 - 1,
    "shr.s32 %r0, -8, 1;": 2**32 - 4,
    "shr.u32 %r0, -8, 1;": 2**31 - 4,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33;": 3,
    "shf.r.clamp.b32 %r0, 7, 9, 40;": 9,
    "bfe.u32 %r0, 0xABCD, 4, 8;": 0xBC,
    "bfe.s32 %r0, 0xABCD, 4, 8;": 0xFFFFFFBC,
    "bfe.s32 %r0, -1, 4, 0;": 0,
    "bfe.u32 %r0, -1, 28, 8;": 15,
    "bfe.s64 %rd0, 0x8000000, 0, 28;": 2**64 - 2**27,
    "bfi.b32 %r0, 0x1F5, 0xAAAA, 4, 8;": 0xAF5A,
    "prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741;": 0xFF774411,
    "popc.b64 %r0, -2;": 63,
    "clz.b32 %r0, 5;": 29,
    "clz.b32 %r0, 0;": 32,
    "bfind.u32 %r0, 5;": 2,
    "bfind.s32 %r0, -1;": 2**32 - 1,
    "bfind.shiftamt.u32 %r0, 5;": 29,
    "brev.b32 %r0, 0x00000183;": 0xC1800000,
    "mov.b32 %r0, {%rs1, %rs2};": 0x80F03C00,
    "mov.b32 {%rs3, %rs0}, %r1;": 0x3C00,
    "mov.b64 %rd1, {%r1, %r2}; mov.b64 {_, %r0}, %rd1;": 0x40004200,
    "{ .reg .b32 a<2>; mov.b32 a1, 1; { .reg .b32 a1; mov.b32 a1, 2; } mov.b32 %r0, a1; }": 1,
    "setp.lt.s32 %p0, -1, 0;": 1,
    "setp.lt.u32 %p0, -1, 0;": 0,
    "setp.ne.f32 %p0, 0f7FC00000, 0f3F800000;": 0,
    "setp.neu.f32 %p0, 0f7FC00000, 0f3F800000;": 1,
    "setp.geu.f32 %p0, 0f7FC00000, 0f3F800000;": 1,
    "setp.nan.f32 %p0, 0f3F800000, 0f7FC00000;": 1,
    "setp.eq.ftz.f32 %p0, 0f00000001, 0f00000000;": 1,
    "testp.infinite.f64 %p0, 0dFFF0000000000000;": 1,
    "testp.finite.f32 %p0, 0f7FC00000;": 0,
    "testp.notanumber.f32 %p0, 0f7FC00000;": 1,
    "setp.lt.bf16 %p0, %rs2, %rs1;": 1,
    "setp.gt.f16x2 %p1|%p0, %r2, %r1;": 1,
    "setp.eq.s32 %p2, 1, 1; setp.lt.and.s32 %p1|%p0, 2, 1, %p2;": 1,
    "setp.eq.s32 %p1, 1, 2; selp.b32 %r0, 4, 5, %p1;": 5,
    "setp.eq.s32 %p1, 1, 2; mov.b32 %r0, 1; @%p1 mov.b32 %r0, 2; @!%p1 add.s32 %r0, %r0, 10;": 11,
    "add.rn.f32 %r0, 0f3F800000, 0f33800000;": 0x3F800000,  # a tie goes to even
    "add.rp.f32 %r0, 0f3F800000, 0f00000001;": 0x3F800001,
    "add.rz.f32 %r0, 0f3F800000, 0f80000001;": 0x3F7FFFFF,
    "add.rm.f32 %r0, 0f3F800000, 0fBF800000;": 0x80000000,
    "add.rz.f64 %rd0, 0d3FDFFFFFFFFFFFFF, 0d3FE0000000000000;": 0x3FEFFFFFFFFFFFFF,
    "add.rz.f64 %rd0, 0dBFF0000000000000, 0dBCB8000000000000;": 0xBFF0000000000001,
    "add.rz.f64 %rd0, 0d7FEFFFFFFFFFFFFF, 0d7FEFFFFFFFFFFFFF;": 0x7FEFFFFFFFFFFFFF,
    "add.sat.f32 %r0, 0f3F800000, 0f3F800000;": 0x3F800000,
    "mul.rz.f32 %r0, 0f7F000000, 0f7F000000;": 0x7F7FFFFF,
    "mul.f32 %r0, 0f00800000, 0fBF000000;": 0x80400000,
    "mul.ftz.f32 %r0, 0f00800000, 0fBF000000;": 0x80000000,
    # (1 + 2^-12)² is a tie in float32. Rounding to float64 first would lose the 2^-80 that breaks it.
    "fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f17800000;": 0x3F801001,
    "fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f00000000;": 0x3F801000,
    "fma.rn.f64 %rd0, 0d3FF0000000000001, 0d3FF0000000000001, 0dBFF0000000000002;": 0x3970000000000000,
    "div.rn.f32 %r0, 0f3F800000, 0f40400000;": 0x3EAAAAAB,
    "div.rz.f32 %r0, 0f3F800000, 0f40400000;": 0x3EAAAAAA,
    "div.full.f32 %r0, 0f7F000000, 0f7F000000;": 0x3F800000,
    "div.approx.f32 %r0, 0f7F000000, 0f7F000000;": 0,
    "sqrt.rn.f32 %r0, 0f40000000;": 0x3FB504F3,
    "rsqrt.approx.f32 %r0, 0f40800000;": 0x3F000000,
    "rcp.rn.f64 %rd0, 0d4010000000000000;": 0x3FD0000000000000,
    "rcp.approx.ftz.f64 %rd0, 0d4008000000000000;": 0x3FD5555500000000,
    "rsqrt.approx.ftz.f64 %rd0, 0d40100000FFFFFFFF;": 0x3FE0000000000000,
    "ex2.approx.f32 %r0, 0fC3020000;": 0x00080000,
    "ex2.approx.ftz.f32 %r0, 0fC3020000;": 0,
    "lg2.approx.f32 %r0, 0f41000000;": 0x40400000,
    "tanh.approx.f32 %r0, 0f3F800000;": 0x3F430000,  # 11 bits of 0x3F42F7D6
    "sin.approx.f32 %r0, 0f33000000;": 0,  # only its absolute error is bounded
    "cos.approx.f32 %r0, 0f4D000000;": 0x3F800000,  # 2^27, at which a float32 holds only whole turns
    "cos.approx.f32 %r0, 0f00000000;": 0x3F800000,
    "max.f32 %r0, 0f7FC00000, 0fBF800000;": 0xBF800000,
    "max.NaN.f32 %r4, 0f7FC00000, 0fBF800000; setp.nan.f32 %p0, %r4, %r4;": 1,
    "max.f32 %r0, 0f80000000, 0f00000000;": 0,
    "min.f32 %r0, 0f00000000, 0f80000000;": 0x80000000,
    "min.xorsign.abs.f32 %r0, 0fC0000000, 0f3F800000;": 0xBF800000,
    "neg.f32 %r0, 0f00000000;": 0x80000000,
    "abs.f16x2 %r0, %r1;": 0x3C004000,
    "copysign.f32 %r0, 0fBF800000, 0f40000000;": 0xC0000000,
    "add.f16x2 %r0, %r1, %r2;": 0x42003C00,
    "fma.rn.relu.f16x2 %r0, %r1, %r2, %r1;": 0x42000000,
    "mul.bf16 %rs0, %rs1, %rs1;": 0x3880,
    "cvt.s32.s8 %r0, %rs2;": 0xFFFFFFF0,
    "cvt.u16.u32 %rs0, %r1;": 0xC000,
    "cvt.s64.s32 %rd0, -2;": 2**64 - 2,
    "cvt.u64.u32 %rd0, -2;": 2**32 - 2,
    "cvt.sat.s8.s32 %r0, -300;": 2**32 - 128,
    "cvt.rn.f32.s32 %r0, 16777219;": 0x4B800002,
    "cvt.rz.f32.s32 %r0, 16777219;": 0x4B800001,
    "cvt.rn.f32.u64 %r0, 0x8000008000000001;": 0x5F000001,
    "cvt.rzi.s32.f32 %r0, 0fC02CCCCD;": 2**32 - 2,
    "cvt.rni.s32.f32 %r0, 0f40200000;": 2,
    "cvt.rzi.s32.f32 %r0, 0f7F800000;": 2**31 - 1,
    "cvt.rzi.u32.f32 %r0, 0fC0000000;": 0,
    "cvt.rzi.s32.f32 %r0, 0f7FC00000;": 0,
    "cvt.rmi.f32.f32 %r0, 0fBF000000;": 0xBF800000,
    "cvt.sat.f32.f32 %r0, 0f7FC00000;": 0,
    "cvt.rn.f16.f32 %rs0, 0f477FF000;": 0x7C00,
    "cvt.rz.f16.f32 %rs0, 0f477FF000;": 0x7BFF,
    "cvt.rn.bf16.f32 %rs0, 0f3F818000;": 0x3F82,
    "cvt.rn.bf16.f32 %rs0, 0f7F800001;": 0x7FFF,
    "cvt.rn.bf16x2.f32 %r0, 0f3F800000, 0f40000000;": 0x3F804000,
    "cvt.f32.f16 %r0, %rs1;": 0x3F800000,
    "cvt.f32.bf16 %r0, %rs2;": 0x80F00000,
    "cvt.rna.tf32.f32 %r0, 0f3F801000;": 0x3F802000,
    "cvt.rn.satfinite.e4m3x2.f32 %rs0, 0f7F800000, 0fBF800000;": 0x7EB8,
    "cvt.rn.satfinite.e5m2x2.f16x2 %rs0, %r1;": 0x3CC0,
    "cvt.rn.f16x2.e4m3x2 %r0, %rs1;": 0x3E000000,
    "st.shared.v2.b32 [shared], {%r1, %r2}; ld.shared.s8 %r0, [shared+1];": 0xFFFFFFC0,
    "st.shared.b16 [shared+2], %rs1; ld.shared.b32 %r0, [global_smem];": 0x3C00FFFF,
    "{ .local .align 4 .b8 own[8]; mov.b64 %rd1, own; cvta.local.u64 %rd2, %rd1; st.b32 [%rd2+4], 6;"
    "cvta.to.local.u64 %rd3, %rd2; ld.local.b32 %r0, [%rd3+4]; }": 6,
    "mov.b64 %rd1, probe_param_0; ld.param.b64 %rd2, [%rd1]; ld.param.b64 %rd3, [probe_param_0];"
    "setp.eq.b64 %p0, %rd2, %rd3;": 1,
    "st.global.v2.b32 [mine], {%r1, %r2}; ld.global.nc.b16 %rs0, [mine+4];": 0x4200,
    "atom.global.exch.b32 %r4, [mine], 7; atom.global.cas.b32 %r4, [mine], 7, 9; ld.global.b32 %r0, [mine];": 9,
    "atom.global.exch.b32 %r4, [mine], 7; atom.global.cas.b32 %r4, [mine], 6, 9; ld.global.b32 %r0, [mine];": 7,
    "red.global.min.s32 [mine], -3; atom.global.max.u32 %r0, [mine], 5;": 2**32 - 3,
    "red.global.add.f32 [mine], 0f00000001; ld.global.b32 %r0, [mine];": 0,
    "red.global.add.noftz.f16x2 [mine], %r1; red.global.add.noftz.f16x2 [mine], %r2;"
    "ld.global.b32 %r0, [mine];": 0x42003C00,
}  # fmt: skip
# The result in %r0, as a function of the thread.
ACROSS_LANES = {
    "shfl.sync.bfly.b32 %r0, thread, 5, 31, -1;": lambda t: t ^ 5,
    "shfl.sync.idx.b32 %r0, thread, 3, 31, -1;": lambda t: t // 32 * 32 + 3,
    "shfl.sync.idx.b32 %r0, thread, 3, 0x181F, -1;": lambda t: t // 8 * 8 + 3,
    "shfl.sync.up.b32 %r0, thread, 2, 0, -1;": lambda t: t - 2 if t % 32 >= 2 else t,
    "shfl.sync.down.b32 %r0, thread, 2, 31, -1;": lambda t: t + 2 if t % 32 < 30 else t,
    "redux.sync.add.s32 %r0, thread, -1;": lambda t: t // 32 * 1024 + 496,
    "setp.lt.u32 %p1, thread, 35; vote.sync.ballot.b32 %r0, %p1, -1;": lambda t: (2**32 - 1, 7, 0, 0)[t // 32],
    "setp.lt.u32 %p1, thread, 35; vote.sync.all.pred %p2, %p1, -1; selp.b32 %r0, 1, 0, %p2;": lambda t: t < 32,
    "elect.sync _|%p1, -1; selp.b32 %r0, 1, 0, %p1;": lambda t: t % 32 == 0,
    "st.shared.b32 [shared], 0; bar.sync 0; red.shared.add.u32 [shared], thread; bar.sync 0;"
    "ld.shared.b32 %r0, [shared];": lambda t: 127 * 64,
    # The lanes leave a loop at different times, and the shuffle must wait for all of them.
    "mov.b32 %r4, 0; bra again; done: shfl.sync.bfly.b32 %r0, %r4, 1, 31, -1; bra end;"
    "again: setp.eq.s32 %p1, %r4, thread; @%p1 bra done; add.s32 %r4, %r4, 1; bra again; end:": lambda t: t ^ 1,
    "shr.u32 %r4, thread, 6; table: .branchtargets low, high; brx.idx %r4, table;"
    "high: mov.b32 %r0, 7; bra joined; low: mov.b32 %r0, 3; joined:": lambda t: 3 if t < 64 else 7,
    # Element (row, column) of the matrix holds 8 × row + column.
    "and.b32 %r4, thread, 63; mad.lo.s32 %r5, %r4, 2, shared; st.shared.b16 [%r5], %r4; bar.sync 0;"
    "and.b32 %r4, thread, 7; mad.lo.s32 %r5, %r4, 16, shared;"
    "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r0}, [%r5];": lambda t: (
        (t % 4 * 16 + t % 32 // 4) * 0x10001 + (8 << 16)
    ),
}


@pytest.mark.parametrize("code", ANSWERS)
def test_an_instruction_gives_the_known_answer(run_ptx, code):
    result = re.findall(r"%(?:p|rs|r|rd)0\b", code)[0]
    widen = {"%p0": "selp.b64 %rd0, 1, 0, %p0;", "%rs0": "cvt.u64.u16 %rd0, %rs0;", "%r0": "cvt.u64.u32 %rd0, %r0;"}
    got = run_ptx(f"{PRELUDE} {code} {widen.get(result, '')} st.global.b64 [mine], %rd0;", threads=32)
    assert {hex(value % 2**64) for value in got} == {hex(ANSWERS[code])}


@pytest.mark.parametrize("code", ACROSS_LANES)
def test_lanes_exchange_the_known_values(run_ptx, code):
    assert run_ptx(f"{code} st.global.b32 [mine], %r0;") == [ACROSS_LANES[code](thread) for thread in range(128)]


def test_all_of_these_are_real_instructions(kernel_text, tmp_path):
    (tmp_path / "all.ptx").write_text(kernel_text("\n".join([PRELUDE, *ANSWERS, *ACROSS_LANES])))
    command = [triton.knobs.nvidia.ptxas.path, "--gpu-name=sm_90a", "-O0", "all.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("dp4a.s32.s32 %r0, 1, 2, 3;", "dp4a.s32.s32"),
        ("add.sat.s32 %r0, 1, 2;", "add.sat.s32"),  # a known instruction with a modifier that is not
        ("prmt.b32.f4e %r0, 1, 2, 3;", "prmt.b32.f4e"),
        ("mov.u32 %r0, %clock;", "%clock"),
        ("bar.sync 1, 64;", "128 threads at once at a barrier for 64"),
        ("call.uni slow_path, ();", "slow_path"),
    ],
)
def test_what_is_unknown_is_named_and_only_if_it_is_reached(run_ptx, code, named):
    with pytest.raises(NotEmulatedError, match=re.escape(named)):
        run_ptx(code)
    assert run_ptx(f"bra past; {code} past: st.global.b32 [mine], 1;") == [1] * 128


def test_a_constant_table_ends_in_the_zeros_that_are_left_out(kernel_text):
    text = kernel_text("ld.global.b64 %rd0, [table]; st.global.b64 [mine], %rd0;")
    text = text.replace(".visible", ".global .align 8 .b8 table[8] = {1, 2};\n.visible")
    out = torch.zeros(128, dtype=torch.int64)
    launching.run(text, "sm_90", (1,), [("out", out)])
    assert out.tolist() == [0x201] * 128


def test_an_error_in_reading_the_ptx_is_not_the_kernels(kernel_text):
    with pytest.raises(NotEmulatedError, match="IndexError"):
        launching.run(kernel_text("").replace(".reqntid", ".unheard_of"), "sm_90", (1,), [("out", 0)])
