"""Conversions between FP32 and packed narrow formats, the low element first, and quick approximations."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.threads import Registers, as_float, asm_pure

LOG2_E = gl.constexpr(1.4426950408889634)
FP16_ONES, BF16_ONES = gl.constexpr(0x3C003C00), gl.constexpr(0x3F803F80)  # a pair of ones in a word
PACK_E4M3 = gl.constexpr("""{
.reg .b16 low, high;
cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
mov.b32 $0, {low, high};
}""")
WIDEN_E4M3 = gl.constexpr("""{
.reg .b16 low, high;
mov.b32 {low, high}, $2;
cvt.rn.f16x2.e4m3x2 $0, low;
cvt.rn.f16x2.e4m3x2 $1, high;
}""")
UNPACK_FP16 = gl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)


@gluon.jit
def prmt(first: gl.tensor, second: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Each nibble of `selector` picks one of the eight bytes."""
    return asm_pure("prmt.b32 $0, $1, $2, $3;", ",r,r,r", (first, second, selector))


@gluon.jit
def pack_bf16(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return asm_pure("cvt.rn.bf16x2.f32 $0, $2, $1;", ",f,f", (low, high))


@gluon.jit
def unpack_bf16(words: Registers) -> Registers:
    return [as_float(words[i // 2] & -0x10000 if i % 2 else words[i // 2] << 16) for i in indices(2 * len(words))]


@gluon.jit
def pack_fp16(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return asm_pure("cvt.rn.f16x2.f32 $0, $2, $1;", ",f,f", (low, high))


@gluon.jit
def pack_pair(low: gl.tensor, high: gl.tensor, ELEMENT: gl.constexpr) -> gl.tensor:
    """`ELEMENT` is "f16" or "bf16"."""
    return pack_fp16(low, high) if ELEMENT == "f16" else pack_bf16(low, high)


@gluon.jit
def unpack_fp16(words: Registers) -> Registers:
    pairs = [gl.inline_asm_elementwise(UNPACK_FP16, "=f,=f,r", [word], (gl.float32,) * 2, True, 1) for word in words]
    return [pairs[i // 2][i % 2] for i in indices(2 * len(words))]


@gluon.jit
def unpack_pairs(words: Registers, ELEMENT: gl.constexpr) -> Registers:
    return unpack_fp16(words) if ELEMENT == "f16" else unpack_bf16(words)


@gluon.jit
def add_fp16_pairs(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return asm_pure("add.f16x2 $0, $1, $2;", ",r,r", (a, b))


@gluon.jit
def fma_fp16_pairs(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    return asm_pure("fma.rn.f16x2 $0, $1, $2, $3;", ",r,r,r", (a, b, c))


@gluon.jit
def pack_e4m3(values: Registers) -> Registers:
    quads = [[values[4 * word + i] for i in indices(4)] for word in indices(len(values) // 4)]
    return [asm_pure(PACK_E4M3, ",f,f,f,f", quad) for quad in quads]


@gluon.jit
def e4m3_to_fp16(words: Registers) -> Registers:
    pairs = [gl.inline_asm_elementwise(WIDEN_E4M3, "=r,=r,r", [word], (gl.int32,) * 2, True, 1) for word in words]
    return [pairs[i // 2][i % 2] for i in indices(2 * len(words))]


@gluon.jit
def fast_exp2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def fast_reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def fast_log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def fast_sigmoid(x: gl.tensor) -> gl.tensor:
    return fast_reciprocal(1 + fast_exp2(x * -LOG2_E))


@gluon.jit
def sum_of_squares(values: Registers) -> gl.tensor:
    total = values[0] * values[0]
    for i in gl.static_range(1, len(values)):
        total += values[i] * values[i]
    return total
