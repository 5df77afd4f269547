"""Each thread's own loads and stores, of one, two or four 32-bit words. Shared memory is addressed in bytes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.threads import Registers, effect, integer_op

MOST_SHARED_BYTES = 227 * 1024
PLAIN_LOAD, PLAIN_STORE = gl.constexpr("ld.global"), gl.constexpr("st.global")


@gluon.constexpr_function
def operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@gluon.constexpr_function
def _vector(words: int) -> str:
    return f".v{words}.b32" if words > 1 else ".b32"


@gluon.constexpr_function
def _load_ptx(opcode: str, words: int, is_guarded: bool) -> str:
    load = f"{opcode}{_vector(words)} {operand_list(0, words)}, [${words}];"
    return f"@${words + 1} {load}" if is_guarded else load


@gluon.constexpr_function
def _store_ptx(opcode: str, words: int) -> str:
    return f"@$2 {opcode}{_vector(words)} [$1], {operand_list(3, words)};"


@gluon.constexpr_function
def tied_operands(count: int) -> str:
    """Constraints for inputs that share their registers with the first outputs."""
    return "".join(f",{i}" for i in range(count))


@gluon.jit
def reserve_shared(BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """The kernel's one allocation. Call `_keep_alive` on it at the kernel's end."""
    return gl.allocate_shared_memory(gl.int32, [(BYTES + 127) // 128, 32], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def shared_base() -> gl.tensor:
    """The address of that allocation, which is aligned to 1024 bytes."""
    return integer_op("mov.u32 $0, global_smem;", "", ())


@gluon.jit
def load_shared(address: gl.tensor, WORDS: gl.constexpr) -> Registers:
    PTX: gl.constexpr = _load_ptx("ld.shared", WORDS, False)
    return gl.inline_asm_elementwise(PTX, "=r," * WORDS + "r", [address], (gl.int32,) * WORDS, False, 1)


@gluon.jit
def load_shared_byte(address: gl.tensor) -> gl.tensor:
    return effect("ld.shared.u8 $0, [$1];", ",r", (address,))


@gluon.jit
def store_shared(address: gl.tensor, words: Registers, guard: gl.tensor) -> None:
    operands = (address, guard) + words
    effect(_store_ptx("st.shared", len(words)), ",r,b" + ",r" * len(words), operands)


@gluon.jit
def load_global(
    pointer: gl.tensor, guard: gl.tensor, otherwise: Registers, OPCODE: gl.constexpr = PLAIN_LOAD
) -> Registers:
    """As many words as `otherwise` has, which is the result where `guard` is false."""
    WORDS: gl.constexpr = len(otherwise)
    CONSTRAINTS: gl.constexpr = "=r," * WORDS + "l,b" + tied_operands(WORDS)
    operands = (pointer, guard) + otherwise
    return gl.inline_asm_elementwise(
        _load_ptx(OPCODE, WORDS, True), CONSTRAINTS, operands, (gl.int32,) * WORDS, False, 1
    )


@gluon.jit
def store_global(pointer: gl.tensor, words: Registers, guard: gl.tensor, OPCODE: gl.constexpr = PLAIN_STORE) -> None:
    operands = (pointer, guard) + words
    effect(_store_ptx(OPCODE, len(words)), ",l,b" + ",r" * len(words), operands)
