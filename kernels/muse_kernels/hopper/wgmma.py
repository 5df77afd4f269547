"""A warpgroup's matrix products of 64 rows, with A in registers and B in shared memory.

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
def _products_ptx(types: str, sums: int, steps: int, step_bytes: int, accumulates: bool, transposed: str) -> str:
    # The descriptor: the address, 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
    lines = [
        ".reg .b32 first, low; .reg .b64 b;",
        f"bfe.u32 first, ${sums + 4 * steps}, 4, 14; wgmma.fence.sync.aligned;",
    ]
    for step in range(steps):
        lines.append(
            f"add.s32 low, first, {(64 << 16) + step * step_bytes // 16}; mov.b64 b, {{low, 0x40000040}};"
            f"wgmma.mma_async.sync.aligned.m64n{2 * sums}{types} {operand_list(0, sums)},"
            f" {operand_list(sums + 4 * step, 4)}, b, {int(accumulates or step > 0)}, 1, 1{transposed};"
        )
    return "{" + "\n".join(lines) + "\nwgmma.commit_group.sync.aligned; }"


@gluon.constexpr_function
def _wait_ptx(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending};"


@gluon.jit
def _accumulate(PTX: gl.constexpr, sums: Registers, a: Registers, b: gl.tensor) -> Registers:
    CONSTRAINTS: gl.constexpr = "=f," * len(sums) + "r," * len(a) + "r" + tied_operands(len(sums))
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, a + (b,) + sums, (gl.float32,) * len(sums), False, 1)


@gluon.jit
def fp8_times_transpose(a: Registers, b: gl.tensor) -> Registers:
    """`A @ B.T` for the 64 E4M3 values from address `b` on in each of 64 rows."""
    PTX: gl.constexpr = _products_ptx("k32.f32.e4m3.e4m3", 32, 2, 32, False, "") + _wait_ptx(0)
    return gl.inline_asm_elementwise(PTX, "=f," * 32 + "r," * 8 + "r", a + (b,), (gl.float32,) * 32, False, 1)


@gluon.jit
def add_fp16_product(sums: Registers, a: Registers, b: gl.tensor) -> Registers:
    """Adds `A @ B`, where B is 64 x 64."""
    return _accumulate(_products_ptx("k16.f32.f16.f16", 32, 4, 2048, True, ", 1") + _wait_ptx(0), sums, a, b)


@gluon.jit
def start_bf16_products(sums: Registers, a: Registers, b: gl.tensor) -> Registers:
    """Starts to add `A @ B.T` for up to 64 of K. Neither `a` nor the sums may be touched until they are awaited."""
    return _accumulate(_products_ptx("k16.f32.bf16.bf16", len(sums), len(a) // 4, 32, True, ", 0"), sums, a, b)


@gluon.jit
def await_products(sums: Registers, PENDING: gl.constexpr) -> Registers:
    """Waits for all that was started but the last `PENDING` calls."""
    CONSTRAINTS: gl.constexpr = "=f" + ",=f" * (len(sums) - 1) + tied_operands(len(sums))
    return gl.inline_asm_elementwise(_wait_ptx(PENDING), CONSTRAINTS, sums, (gl.float32,) * len(sums), False, 1)
