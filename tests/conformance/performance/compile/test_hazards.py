"""The scan for writes to the registers of a wgmma in flight."""

import pytest
import torch

import rudnn
from rudnn.runtime import compile_only
from rudnn_conformance._performance.compile.hazards import overwrites_in_flight

pytestmark = pytest.mark.kernels

OPEN = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4].tnspB, R24"  # reads R8 to R11, and sums in R24 to R31
FIRST, SECOND = f"{OPEN}, gsb0", "HGMMA.64x16x16.F32.BF16 R24, R12, gdesc[UR8], R24, gsb0"
WAIT, WAIT_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE = "MOV R9, R2"


def scan(*lines):
    return overwrites_in_flight(
        "\n".join(
            line if line.endswith(":") else f"        /*{16 * at:04x}*/    {line} ;"
            for at, line in enumerate((*lines, "EXIT"))
        )
    )


def test_the_message_names_both_instructions():
    assert scan(FIRST, WRITE, WAIT) == [f"`MOV R9, R2` at 0x0010 overwrites R9 of `{FIRST}` at 0x0000"]


@pytest.mark.parametrize(
    ("harmful", "harmless"),
    [
        ("MOV R11, R2", "MOV R12, R11"),
        ("@P0 FMUL R31, R2, R3", "FMUL R32, R2, R3"),
        ("LDS.64 R7, [R2]", "LDS R7, [R8]"),
        ("LDG.E.128 R5, desc[UR4][R2.64]", "LDG.E.128 R4, desc[UR4][R8.64]"),
        ("LDSM.16.M88.4 R5, [R2]", "LDSM.16.M88.2 R5, [R2]"),
        ("IMAD.WIDE.U32 R7, R2, R3, RZ", "IMAD.U32 R7, R2, R3, RZ"),
        ("CS2R R23, SRZ", "CS2R.32 R23, SR_CLOCKLO"),
        ("F2F.F64.F32 R7, R2", "F2F.F32.F64 R7, R2"),
        ("SHFL.BFLY PT, R8, R2, 0x2, 0x1f", "ISETP.GE.AND P0, PT, R8, RZ, PT"),
        ("LOP3.LUT P0, R8, R2, 0x1, RZ, 0xc0, !PT", "LOP3.LUT P0, RZ, R8, 0x1, RZ, 0xc0, !PT"),
        ("MOV R8, UR8", "R2UR UR8, R8"),
        ("LDL R8, [R1]", "STL [R8], R8"),
        ("HGMMA.64x8x16.F32 R8, gdesc[UR4], RZ, !UPT", OPEN),
    ],
)
def test_which_registers_an_instruction_writes(harmful, harmless):
    assert len(scan(FIRST, harmful, WAIT)) == 1
    assert scan(FIRST, harmless, WAIT) == scan(harmful.replace("HGMMA", "NOP"), FIRST, WAIT, WRITE) == []


@pytest.mark.parametrize(
    ("opcode", "last"),
    [
        ("HGMMA.64x256x16.F32", 151),
        ("HGMMA.64x64x16.F16", 39),
        ("HGMMA.64x8x8.F32.TF32", 27),
        ("QGMMA.64x32x32.F32.E4M3.E4M3", 39),
        ("IGMMA.64x32x32.S8.S8", 39),
        ("BGMMA.64x32x256.AND.POPC", 39),
    ],
)
def test_accumulators_of_every_type(opcode, last):
    product = f"{opcode} R24, gdesc[UR4], RZ, !UPT, gsb0"
    assert [len(scan(product, f"MOV R{at}, RZ", WAIT)) for at in (23, 24, last, last + 1)] == [0, 1, 1, 0]


EMPTY_GROUP = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"
PATHS = {
    "the latest group stays in flight": ([FIRST, WAIT_BUT_ONE, WRITE], [FIRST, SECOND, WAIT_BUT_ONE, WRITE]),
    "the group is closed later": ([OPEN, SECOND, WAIT_BUT_ONE, WRITE], [OPEN, SECOND, WAIT, WRITE]),
    "the group is not closed": ([OPEN, WAIT, WRITE], [OPEN, EMPTY_GROUP, WAIT, WRITE]),
    "a wait for copies": ([FIRST, "DEPBAR.LE SB0, 0x0", WRITE], [FIRST, WAIT, WRITE]),
    "a guarded wait": ([FIRST, f"@P0 {WAIT}", WRITE], [FIRST, f"@P0 {WAIT}", WAIT, WRITE]),
    "a branch around the wait": (
        [FIRST, "@P0 BRA `(.L_x_0)", WAIT, ".L_x_0:", WRITE],
        [FIRST, "@P0 BRA `(.L_x_0)", "NOP", ".L_x_0:", WAIT, WRITE],
    ),
    "a branch around the write": (
        [FIRST, "BRA.U !UP0, `(.L_x_0)", WRITE, ".L_x_0:", WAIT],
        [FIRST, "BRA `(.L_x_0)", WRITE, ".L_x_0:", WAIT],
    ),
    "a branch around the next group": (
        [FIRST, "@P0 BRA `(.L_x_0)", SECOND, ".L_x_0:", WAIT_BUT_ONE, WRITE],
        [FIRST, "@P0 BRA `(.L_x_0)", ".L_x_0:", SECOND, WAIT_BUT_ONE, WRITE],
    ),
    "an exit": ([FIRST, "@P0 EXIT", WRITE], [FIRST, "EXIT", WRITE]),
    "the next turn of a loop": (
        [".L_x_0:", WRITE, "MOV R12, R3", FIRST, SECOND, WAIT_BUT_ONE, "@P0 BRA `(.L_x_0)", WAIT],
        [".L_x_0:", WRITE, FIRST, WAIT_BUT_ONE, "MOV R12, R3", SECOND, WAIT_BUT_ONE, "@P0 BRA `(.L_x_0)", WAIT],
    ),
    "a subroutine": (
        [FIRST, "CALL.REL.NOINC `($divide)", WAIT, "EXIT", "$divide:", WRITE, "RET.REL.NODEC R8 `(kernel)"],
        [FIRST, "CALL.REL.NOINC `($divide)", WAIT, WRITE, "EXIT", "$divide:", "RET.REL.NODEC R8 `(kernel)"],
    ),
    "after a subroutine": (
        [FIRST, "CALL.REL.NOINC `($f)", WRITE, "EXIT", "$f:", "RET.REL.NODEC R2 `(kernel)"],
        [FIRST, "CALL.REL.NOINC `($f)", WRITE, "EXIT", "$f:", WAIT, "RET.REL.NODEC R2 `(kernel)"],
    ),
}


@pytest.mark.parametrize("name", PATHS)
def test_a_product_is_followed_to_its_wait(name):
    faulty, sound = PATHS[name]
    assert (len(scan(*faulty)), scan(*sound)) == (1, [])


def test_real_kernels_pass_until_their_waits_are_weakened():
    q = torch.empty(4, 16, 4096, 128, dtype=torch.bfloat16, requires_grad=True)
    with compile_only("sm_90") as builds:
        rudnn.attention(q, q, q, causal=True).backward(q.detach())
    listings = [build.assembly for build in builds if "HGMMA" in build.assembly]
    assert [overwrites_in_flight(sass) for sass in listings] == [[]] * 3
    assert all(overwrites_in_flight(sass.replace("gsb0, 0x0", "gsb0, 0x1")) for sass in listings)
