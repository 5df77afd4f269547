"""Warpgroup matrix products with the A operand in registers.

Lane 4g + t of warp w holds, of each 16 columns of A, four registers of two elements:
row 16w + g then row 16w + g + 8 at columns 2t and 2t + 1, and the same two rows at 2t + 8 and 2t + 9.
Of each 8 columns of the result it holds four values: those two rows, at columns 2t and 2t + 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import operand_list, tied_operands
from muse_kernels.hopper.threads import Registers


@gluon.jit
def core_matrix_descriptor(address: gl.tensor, k_pitch: gl.tensor) -> gl.tensor:
    """The low word that describes an unswizzled B operand.

    Eight values along K make a granule of 16 bytes. The granules of consecutive columns are adjacent,
    and a column's next granule lies `k_pitch` granules on. Adding n to the word moves n granules.
    """
    return (address >> 4 & 0x3FFF) | k_pitch << 16


@gluon.constexpr_function
def _products_ptx(sums: int, steps: int) -> str:
    a, descriptor, stride = sums, sums + 4 * steps, sums + 4 * steps + 1
    lines = [".reg .b32 low; .reg .b64 b; wgmma.fence.sync.aligned;"]
    for step in range(steps):
        lines.append(
            f"mad.lo.s32 low, ${stride}, {step}, ${descriptor}; mov.b64 b, {{low, 8}};"
            f"wgmma.mma_async.sync.aligned.m64n{2 * sums}k16.f32.bf16.bf16"
            f" {operand_list(0, sums)}, {operand_list(a + 4 * step, 4)}, b, 1, 1, 1, 0;"
        )
    return "{" + "\n".join(lines) + "\nwgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"


@gluon.jit
def add_products(sums: Registers, a: Registers, descriptor: gl.tensor, stride: gl.tensor) -> Registers:
    """`sums + A @ B` in BF16, waited for. `stride` is added to the descriptor for every 16 of K."""
    CONSTRAINTS: gl.constexpr = "=f," * len(sums) + "r," * len(a) + "r,r" + tied_operands(len(sums))
    PTX: gl.constexpr = _products_ptx(len(sums), len(a) // 4)
    return gl.inline_asm_elementwise(
        PTX, CONSTRAINTS, a + (descriptor, stride) + sums, (gl.float32,) * len(sums), False, 1
    )
