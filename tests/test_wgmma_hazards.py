"""The search for overwritten wgmma operands, which the tests that compile kernels apply to each of them."""

import pytest

from support.wgmma_hazards import overwritten_operands

FIRST = "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR16], R24, gsb0"
SECOND = "HGMMA.64x16x16.F32.BF16 R32, R44, gdesc[UR20], R32, gsb0"
ALL_BUT_ONE, ALL = "WARPGROUP.DEPBAR.LE gsb0, 0x1", "WARPGROUP.DEPBAR.LE gsb0, 0x0"


def faults_in(*instructions):
    """As `cuobjdump` prints them, 16 bytes apart."""
    lines = [f"  /*{16 * index:04x}*/    {text} ;  /* 0x01e0001058187df0 */" for index, text in enumerate(instructions)]
    return overwritten_operands("\n".join(lines))


@pytest.mark.parametrize(
    "writer",
    [
        "MOV R43, R2",
        "@!P0 PRMT R40, R2, 0x5140, R3",
        "LDS.128 R40, [R2]",
        "SHFL.IDX PT, R41, R2, RZ, 0x1f",
        "LOP3.LUT P0, R42, R2, 0x1, RZ, 0xc0, !PT",
        "HGMMA.64x32x16.F32.BF16 R32, gdesc[UR8], R32",
    ],
)
def test_a_write_before_the_wait_that_covers_a_wgmma_is_found(writer):
    (fault,) = faults_in(FIRST, ALL_BUT_ONE, writer, ALL, "EXIT")
    assert fault.startswith("0x20: ") and fault.endswith(f"overwrites the A operand of 0x0: {FIRST}")


@pytest.mark.parametrize(
    "instructions",
    [
        [FIRST, ALL, "MOV R40, R2"],
        [FIRST, SECOND, ALL_BUT_ONE, "MOV R40, R2"],
        [FIRST, "MOV R44, R40", "STS [R40], R41", "ISETP.GE.AND P0, PT, R40, RZ, PT", "R2UR UR4, R40"],
        [FIRST, "BRA 0x30", "MOV R40, R2", ALL],
        [FIRST, "EXIT", "MOV R40, R2"],
    ],
    ids=["waited for", "an older group", "only read", "jumped over", "after the end"],
)
def test_sound_code_has_no_fault(instructions):
    assert not faults_in(*instructions, "EXIT")


def test_a_loop_that_refills_both_operands_after_waiting_for_one_has_a_fault_in_the_other():
    (fault,) = faults_in("LDS.128 R40, [R2]", "LDS.128 R44, [R3]", FIRST, SECOND, ALL_BUT_ONE, "@P0 BRA 0x0", "EXIT")
    assert fault == f"0x10: LDS.128 R44, [R3] overwrites the A operand of 0x30: {SECOND}"


def test_a_wait_that_a_branch_skips_covers_nothing():
    assert faults_in(FIRST, "@P0 BRA 0x30", ALL, "MOV R40, R2", "EXIT")
