"""A warpgroup's matrix products of 64 rows, with B in shared memory and A mostly in registers.

Warp w has rows 16w to 16w + 15. Its A operand and every eight columns of its accumulator are laid out
as in `mma`, except that FP8 puts four elements in a register. B has rows of 128 bytes whose
16-byte vectors are swizzled: vector c of row r lies at c ^ (r % 8).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import operand_list, tied_operands
from muse_kernels.hopper.threads import Registers

SWIZZLE_PERIOD = gl.constexpr(1024)  # bytes: eight rows. B must start at a multiple of it.
DEFAULT_ELEMENT = gl.constexpr("bf16")  # Triton 3.6 cannot take a plain string as an argument's default


@gluon.jit
def swizzle_128b(row: gl.tensor, vector: gl.tensor) -> gl.tensor:
    return row * 128 + ((vector ^ row) & 7) * 16


@gluon.constexpr_function
def _descriptor_ptx(name: str, first: str, offset: int) -> str:
    """Builds a matrix descriptor: the address, 1024 bytes between groups of eight rows, and the 128-byte swizzle."""
    return f"add.s32 low, {first}, {(64 << 16) + offset // 16}; mov.b64 {name}, {{low, 0x40000040}};"


@gluon.constexpr_function
def _wgmma_ptx(types: str, acc_words: int, steps: int, step_bytes: int, accumulates: bool, transposed: str) -> str:
    n = acc_words * (2 if types.startswith(".f32", 3) else 4)
    lines = [
        ".reg .b32 first, low; .reg .b64 b;",
        f"bfe.u32 first, ${acc_words + 4 * steps}, 4, 14; wgmma.fence.sync.aligned;",
    ]
    for step in range(steps):
        lines.append(
            f"{_descriptor_ptx('b', 'first', step * step_bytes)}"
            f"wgmma.mma_async.sync.aligned.m64n{n}{types} {operand_list(0, acc_words)},"
            f" {operand_list(acc_words + 4 * step, 4)}, b, {int(accumulates or step > 0)}, 1, 1{transposed};"
        )
    return "{" + "\n".join(lines) + "\nwgmma.commit_group.sync.aligned; }"


@gluon.constexpr_function
def _shared_wgmma_ptx(acc_words: int, element: str) -> str:
    lines = [".reg .b32 first_a, first_b, low; .reg .b64 a, b;"]
    lines += [f"bfe.u32 first_{name}, ${acc_words + i}, 4, 14;" for i, name in enumerate("ab")]
    lines.append("wgmma.fence.sync.aligned;")
    for step in range(4):
        lines += [_descriptor_ptx(name, f"first_{name}", 32 * step) for name in "ab"]
        shape = f"m64n{2 * acc_words}k16.f32.{element}.{element}"
        lines.append(f"wgmma.mma_async.sync.aligned.{shape} {operand_list(0, acc_words)}, a, b, 1, 1, 1, 0, 0;")
    return "{" + "\n".join(lines) + "\nwgmma.commit_group.sync.aligned; }"


@gluon.constexpr_function
def _wait_ptx(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending};"


@gluon.jit
def _accumulate(PTX: gl.constexpr, acc: Registers, a: Registers, b: gl.tensor) -> Registers:
    CONSTRAINTS: gl.constexpr = "=f," * len(acc) + "r," * len(a) + "r" + tied_operands(len(acc))
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, a + (b,) + acc, (gl.float32,) * len(acc), False, 1)


@gluon.jit
def wgmma_e4m3(a: Registers, b: gl.tensor) -> Registers:
    """Returns `A @ B.T`, summed in FP16 pairs. B is the 64 E4M3 values from address `b` on, in each of 64 rows."""
    PTX: gl.constexpr = _wgmma_ptx("k32.f16.e4m3.e4m3", 16, 2, 32, False, "") + _wait_ptx(0)
    return gl.inline_asm_elementwise(PTX, "=r," * 16 + "r," * 8 + "r", a + (b,), (gl.int32,) * 16, False, 1)


@gluon.jit
def wgmma_square(
    acc: Registers, a: Registers, b: gl.tensor, ELEMENT: gl.constexpr, WAITS: gl.constexpr = True
) -> Registers:
    """Adds `A @ B`, where B is 64 x 64 of "f16" or "bf16". Without `WAITS`, it only starts the product."""
    TYPES: gl.constexpr = "k16.f32." + ELEMENT + "." + ELEMENT
    return _accumulate(_wgmma_ptx(TYPES, 32, 4, 2048, True, ", 1") + (_wait_ptx(0) if WAITS else ""), acc, a, b)


@gluon.jit
def wgmma_async(acc: Registers, a: Registers, b: gl.tensor, ELEMENT: gl.constexpr = DEFAULT_ELEMENT) -> Registers:
    """Starts to add `A @ B.T` for up to 64 of K. Neither `a` nor `acc` may be touched before `wgmma_wait`."""
    gl.static_assert(len(a) <= 16, "B's swizzled rows are 128 bytes, which is four steps of 16 of K")
    gl.static_assert(len(acc) % 4 == 0 and len(acc) <= 128, "wgmma's N is a multiple of 8, up to 256")
    TYPES: gl.constexpr = "k16.f32." + ELEMENT + "." + ELEMENT
    return _accumulate(_wgmma_ptx(TYPES, len(acc), len(a) // 4, 32, True, ", 0"), acc, a, b)


@gluon.jit
def wgmma_shared_async(acc: Registers, a: gl.tensor, b: gl.tensor, ELEMENT: gl.constexpr) -> Registers:
    """Starts to add `A @ B.T` for 64 of K, as `wgmma_async` does, but with A in shared memory and laid out as B is."""
    CONSTRAINTS: gl.constexpr = "=f," * len(acc) + "r,r" + tied_operands(len(acc))
    PTX: gl.constexpr = _shared_wgmma_ptx(len(acc), ELEMENT)
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, (a, b) + acc, (gl.float32,) * len(acc), False, 1)


@gluon.jit
def wgmma_wait(acc: Registers, PENDING: gl.constexpr) -> Registers:
    """Waits for every product that was started, except those of the last `PENDING` calls."""
    CONSTRAINTS: gl.constexpr = "=f" + ",=f" * (len(acc) - 1) + tied_operands(len(acc))
    return gl.inline_asm_elementwise(_wait_ptx(PENDING), CONSTRAINTS, acc, (gl.float32,) * len(acc), False, 1)
