"""A warp's 16 x 8 x 16 matrix product.

Lane 4g + t holds, two elements to a register:
  of A, row g then row g + 8 at columns 2t and 2t + 1, and the same two rows at 2t + 8 and 2t + 9;
  of B, column g at rows 2t and 2t + 1, then at 2t + 8 and 2t + 9.
Of the FP32 accumulator it holds row g at columns 2t and 2t + 1, then row g + 8 at the same columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.threads import Registers, asm_volatile


@gluon.constexpr_function
def _mma_ptx(element: str) -> str:
    registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{element}.{element}.f32 {registers};"


@gluon.jit
def mma(acc: Registers, a: Registers, b0: gl.tensor, b1: gl.tensor, ELEMENT: gl.constexpr) -> Registers:
    operands = a + (b0, b1) + acc
    CONSTRAINTS: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    return gl.inline_asm_elementwise(_mma_ptx(ELEMENT), CONSTRAINTS, operands, (gl.float32,) * 4, False, 1)


@gluon.jit
def movmatrix(word: gl.tensor) -> gl.tensor:
    """Transposes an 8 x 8 matrix of 16-bit values, of which lane 4g + t has row g at columns 2t and 2t + 1."""
    return asm_volatile("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", ",r", (word,))
