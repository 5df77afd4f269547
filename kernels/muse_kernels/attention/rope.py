"""The sine and cosine of RoPE's large angles."""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import INTERPRETED

# The hardware's sine is accurate only near zero, so whole turns are taken off first, with 2 pi in two parts.
SINE_AND_COSINE = tl.constexpr("""{
.reg .f32 turns, rest;
mul.f32 turns, $2, 0f3E22F983;
cvt.rni.f32.f32 turns, turns;
fma.rn.f32 rest, turns, 0fC0C90FDB, $2;
fma.rn.f32 rest, turns, 0f343BBD2E, rest;
sin.approx.ftz.f32 $0, rest;
cos.approx.ftz.f32 $1, rest;
}""")


@triton.jit
def sine_and_cosine(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if INTERPRETED:
        sine, cosine = tl.sin(angle), tl.cos(angle)
    else:
        sine, cosine = tl.inline_asm_elementwise(SINE_AND_COSINE, "=f,=f,f", [angle], (tl.float32, tl.float32), True, 1)
    return sine, cosine
