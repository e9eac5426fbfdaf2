"""Small programs in PTX, each right as it stands, and wrong with one line taken out."""

import pytest

from rudnn_conformance._devices.emulator import KernelFaultError, NotEmulatedError

PLACES = "mad.lo.s32 %r1, thread, 8, shared; xor.b32 %r2, thread, 32; mad.lo.s32 %r2, %r2, 8, shared;"
EXCHANGE = f"""
{PLACES}
st.shared.b32 [%r1], thread;
bar.sync 0;
ld.shared.b32 %r0, [%r2];
bar.sync 1;
st.shared.b32 [%r1], 1000;
bar.sync 2;
st.shared.b32 [%r2], 2000;
st.global.b32 [mine], %r0;
"""
COPY = f"""
{PLACES} st.global.b32 [mine], thread;
cp.async.ca.shared.global [%r1], [mine], 8, 4;
cp.async.commit_group;
cp.async.ca.shared.global [%r1+2048], [mine], 8; cp.async.commit_group;
cp.async.wait_group 1;
bar.sync 0;
ld.shared.b64 %rd0, [%r2];
st.global.b64 [mine], %rd0;
"""
HAND_OVER = f"""
{PLACES} setp.eq.u32 %p1, thread, 0; @%p1 mbarrier.init.shared.b64 [shared+4000], 256;
bar.sync 0;
st.shared.b32 [%r1], thread;
mbarrier.arrive.shared.b64 _, [shared+4000];
again: mbarrier.try_wait.parity.shared.b64 %p2, [shared+4000], 0; @!%p2 bra again;
ld.shared.b32 %r0, [%r2];
st.global.b32 [mine], %r0;
"""
COPY_WITH_MBARRIER = HAND_OVER.replace(
    "st.shared.b32 [%r1], thread;", "st.global.b32 [mine], thread; cp.async.ca.shared.global [%r1], [mine], 4;"
).replace("mbarrier.arrive.shared.b64 _,", "cp.async.mbarrier.arrive.noinc.shared.b64")


@pytest.mark.parametrize("body", [EXCHANGE, COPY, HAND_OVER, COPY_WITH_MBARRIER])
@pytest.mark.parametrize("seed", range(3))
def test_a_well_ordered_program_passes(run_ptx, body, seed):
    assert run_ptx(body, 256, seed) == [thread ^ 32 for thread in range(256)]


@pytest.mark.parametrize(
    ("body", "dropped", "kind", "told"),
    [
        (EXCHANGE, 3, "race", r"reads what another warp has written at probe.py:2.*at probe.py:4"),
        (EXCHANGE, 5, "race", r"writes what another warp has read at probe.py:4.*at probe.py:6"),
        (EXCHANGE, 7, "race", r"writes what another warp has written at probe.py:6.*at probe.py:8"),
        (COPY, 3, "wait", r"copy at probe.py:2 may still be writing.*at probe.py:7"),
        (COPY, 5, "wait", r"copy at probe.py:2 may still be writing.*at probe.py:7"),
        (COPY, 6, "wait", r"copy at probe.py:2 may still be writing.*at probe.py:7"),  # another warp's copy
        (HAND_OVER, 2, "race", r"at probe.py:4"),
        (HAND_OVER, 4, "deadlock", r"warps 0, 1, 2, 3 for an mbarrier at probe.py:5"),
        (HAND_OVER, 5, "race", r"written at probe.py:3.*at probe.py:6"),
        (COPY_WITH_MBARRIER, 5, "wait", r"copy at probe.py:3.*at probe.py:6"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_dropped_line_is_found_in_any_order_of_warps(run_ptx, body, dropped, kind, told, seed):
    lines = body.strip().splitlines()
    lines[dropped - 1] = ""
    with pytest.raises(KernelFaultError, match=told) as caught:
        run_ptx("\n".join(lines), 256, seed)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("body", "kind", "told"),
    [
        ("st.shared.b32 [shared], thread;", "race", "different values to one address"),
        ("ld.shared.b32 %r0, [shared+2];", "address", "misaligned"),
        ("ld.shared.b32 %r0, [shared+4096];", "address", "byte 4096 of 4096"),
        ("ld.shared.b32 %r0, [shared+-4];", "address", "byte -4 of 4096"),
        ("ld.global.b32 %r0, [mine+2];", "address", "misaligned"),
        ("st.global.b32 [mine+8], 0;", "address", "offset 128 of `out`"),
        ("mov.b64 %rd1, 0; ld.global.b32 %r0, [%rd1];", "address", "no tensor"),
        ("bar.sync 1, 256;", "deadlock", "barrier 1"),
        ("trap;", "assertion", "traps"),
    ],
)
def test_a_wrong_statement_is_found(run_ptx, body, kind, told):
    with pytest.raises(KernelFaultError, match=f"{told}.*at probe.py:1") as caught:
        run_ptx(body)
    assert caught.value.kind == kind


def test_warps_may_store_one_value_to_one_address(run_ptx):
    body = "st.shared.b32 [shared], 5; bar.sync 0; ld.shared.b32 %r0, [shared]; st.global.b32 [mine], %r0;"
    assert run_ptx(body, 256) == [5] * 256


def test_the_seed_picks_the_order_of_warp_groups(run_ptx):
    body = "mul.wide.u32 %rd1, thread, 8; sub.s64 %rd1, mine, %rd1; shr.u32 %r1, thread, 7; st.global.b32 [%rd1], %r1;"
    last = [run_ptx(body, 384, seed)[0] for seed in range(20)]
    assert set(last) == {0, 1, 2}
    assert last == [run_ptx(body, 384, seed)[0] for seed in range(20)]


def test_a_program_that_waits_for_a_later_one_is_not_blamed(run_ptx):
    with pytest.raises(NotEmulatedError, match="waits for a later one"):
        run_ptx("again: ld.volatile.global.b32 %r0, [mine]; setp.eq.s32 %p1, %r0, 0; @%p1 bra again;", programs=2)
