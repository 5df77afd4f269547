"""Each thread's own loads and stores, of one, two or four 32-bit words. Shared memory is addressed in bytes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.threads import Registers, as_float, asm_pure, asm_volatile, opaque

MOST_SHARED_BYTES = 227 * 1024
PLAIN_LOAD, PLAIN_STORE = gl.constexpr("ld.global"), gl.constexpr("st.global")


@gluon.constexpr_function
def operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@gluon.constexpr_function
def vector_type(words: int) -> str:
    return f".v{words}.b32" if words > 1 else ".b32"


@gluon.constexpr_function
def _load_ptx(opcode: str, words: int, is_guarded: bool) -> str:
    load = f"{opcode}{vector_type(words)} {operand_list(0, words)}, [${words}];"
    return f"@${words + 1} {load}" if is_guarded else load


@gluon.constexpr_function
def _store_ptx(opcode: str, words: int) -> str:
    return f"@$2 {opcode}{vector_type(words)} [$1], {operand_list(3, words)};"


@gluon.constexpr_function
def tied_operands(count: int) -> str:
    """Writes the constraints for inputs that share their registers with the first outputs."""
    return "".join(f",{i}" for i in range(count))


@gluon.jit
def reserve_shared(BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Makes the kernel's one allocation of shared memory. Pass it to `keep_shared` at the kernel's end."""
    return gl.allocate_shared_memory(gl.int32, [(BYTES + 127) // 128, 32], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def keep_shared(shared: gl.shared_memory_descriptor) -> None:
    """Gluon drops an allocation that only PTX uses, so this is a store that never runs."""
    if opaque(0) != 0:
        shared.index(0).store(gl.zeros([32], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def shared_base() -> gl.tensor:
    """Returns the address of the kernel's shared memory, which is aligned to 1024 bytes."""
    return asm_pure("mov.u32 $0, global_smem;", "", ())


@gluon.jit
def load_shared(address: gl.tensor, WORDS: gl.constexpr) -> Registers:
    PTX: gl.constexpr = _load_ptx("ld.shared", WORDS, False)
    return gl.inline_asm_elementwise(PTX, "=r," * WORDS + "r", [address], (gl.int32,) * WORDS, False, 1)


@gluon.jit
def load_shared_byte(address: gl.tensor) -> gl.tensor:
    return asm_volatile("ld.shared.u8 $0, [$1];", ",r", (address,))


@gluon.jit
def load_shared_half(address: gl.tensor) -> gl.tensor:
    return asm_volatile("ld.shared.u16 $0, [$1];", ",r", (address,))


@gluon.jit
def store_shared(address: gl.tensor, words: Registers, guard: gl.tensor) -> None:
    operands = (address, guard) + words
    asm_volatile(_store_ptx("st.shared", len(words)), ",r,b" + ",r" * len(words), operands)


@gluon.jit
def store_shared_half(address: gl.tensor, word: gl.tensor) -> None:
    asm_volatile("st.shared.u16 [$1], $2;", ",r,r", (address, word))


@gluon.jit
def load_global(
    pointer: gl.tensor, guard: gl.tensor, otherwise: Registers, OPCODE: gl.constexpr = PLAIN_LOAD
) -> Registers:
    """Loads as many words as `otherwise` has. Where `guard` is false, the result is `otherwise`."""
    WORDS: gl.constexpr = len(otherwise)
    CONSTRAINTS: gl.constexpr = "=r," * WORDS + "l,b" + tied_operands(WORDS)
    operands = (pointer, guard) + otherwise
    return gl.inline_asm_elementwise(
        _load_ptx(OPCODE, WORDS, True), CONSTRAINTS, operands, (gl.int32,) * WORDS, False, 1
    )


@gluon.jit
def stream_vector(pointer: gl.tensor) -> Registers:
    """Loads four words that are read only once, and so get no place in L1."""
    PTX: gl.constexpr = _load_ptx("ld.global.L1::no_allocate", 4, False)
    return gl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,l", [pointer], (gl.int32,) * 4, False, 1)


@gluon.jit
def load_global_half(pointer: gl.tensor, guard: gl.tensor) -> gl.tensor:
    """Loads two bytes into the low half of a word. The result is undefined where `guard` is false."""
    return asm_volatile("@$2 ld.global.u16 $0, [$1];", ",l,b", (pointer, guard))


@gluon.jit
def store_global_half(pointer: gl.tensor, word: gl.tensor) -> None:
    asm_volatile("st.global.u16 [$1], $2;", ",l,r", (pointer, word))


@gluon.jit
def store_global_byte(pointer: gl.tensor, word: gl.tensor) -> None:
    asm_volatile("st.global.u8 [$1], $2;", ",l,r", (pointer, word))


@gluon.jit
def load_floats(pointer: gl.tensor, COUNT: gl.constexpr) -> Registers:
    quads = [load_global(pointer + 4 * quad, True, (0, 0, 0, 0)) for quad in indices(COUNT // 4)]
    return [as_float(quads[i // 4][i % 4]) for i in indices(COUNT)]


@gluon.jit
def store_global(pointer: gl.tensor, words: Registers, guard: gl.tensor, OPCODE: gl.constexpr = PLAIN_STORE) -> None:
    operands = (pointer, guard) + words
    asm_volatile(_store_ptx(OPCODE, len(words)), ",l,b" + ",r" * len(words), operands)


@gluon.jit
def prefetch_l2(pointer: gl.tensor, guard: gl.tensor) -> None:
    asm_volatile("@$2 prefetch.global.L2 [$1];", ",l,b", (pointer, guard))


@gluon.jit
def prefetch_l2_bulk(pointer: gl.tensor, size: gl.tensor, guard: gl.tensor) -> None:
    asm_volatile("@$3 cp.async.bulk.prefetch.L2.global [$1], $2;", ",l,r,b", (pointer, size, guard))


@gluon.jit
def ldmatrix(row: gl.tensor, TRANSPOSED: gl.constexpr = False) -> Registers:
    """Loads four tiles of 8 x 16 bytes.

    Each eight lanes give the addresses of one tile's rows, and lane 4g + t gets word t of every tile's row g.
    """
    PTX: gl.constexpr = (
        "ldmatrix.sync.aligned.m8n8.x4" + (".trans" if TRANSPOSED else "") + ".shared.b16 {$0, $1, $2, $3}, [$4];"
    )
    return gl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [row], (gl.int32,) * 4, False, 1)
