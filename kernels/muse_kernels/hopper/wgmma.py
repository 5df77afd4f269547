"""A warpgroup's 64 x 64 matrix products, with A in registers and B in shared memory.

Warp w has rows 16w to 16w + 15. Its A operand and every eight columns of its sums are laid out
as in `mma`, except that FP8 puts four elements in a register. B has rows of 128 bytes whose
16-byte granules are swizzled: granule c of row r lies at c ^ (r % 8).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import operand_list, tied_operands
from muse_kernels.hopper.threads import Registers


@gluon.jit
def swizzled(row: gl.tensor, granule: gl.tensor) -> gl.tensor:
    return row * 128 + ((granule ^ row) & 7) * 16


@gluon.constexpr_function
def _products_ptx(shape: str, steps: int, step_bytes: int, accumulates: bool, transposed: str) -> str:
    # The descriptor: the address, 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
    lines = [
        ".reg .b32 first, low; .reg .b64 b;",
        f"bfe.u32 first, ${32 + 4 * steps}, 4, 14; wgmma.fence.sync.aligned;",
    ]
    for step in range(steps):
        lines.append(
            f"add.s32 low, first, {(64 << 16) + step * step_bytes // 16}; mov.b64 b, {{low, 0x40000040}};"
            f"wgmma.mma_async.sync.aligned.{shape} {operand_list(0, 32)}, {operand_list(32 + 4 * step, 4)},"
            f" b, {int(accumulates or step > 0)}, 1, 1{transposed};"
        )
    return "{" + "\n".join(lines) + "\nwgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"


@gluon.jit
def fp8_times_transpose(a: Registers, b: gl.tensor) -> Registers:
    """`A @ B.T` for the 64 E4M3 values from address `b` on in each row."""
    PTX: gl.constexpr = _products_ptx("m64n64k32.f32.e4m3.e4m3", 2, 32, False, "")
    return gl.inline_asm_elementwise(PTX, "=f," * 32 + "r," * 8 + "r", a + (b,), (gl.float32,) * 32, False, 1)


@gluon.jit
def add_fp16_product(sums: Registers, a: Registers, b: gl.tensor) -> Registers:
    PTX: gl.constexpr = _products_ptx("m64n64k16.f32.f16.f16", 4, 2048, True, ", 1")
    CONSTRAINTS: gl.constexpr = "=f," * 32 + "r," * 16 + "r" + tied_operands(32)
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, a + (b,) + sums, (gl.float32,) * 32, False, 1)
