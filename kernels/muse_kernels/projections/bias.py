"""A linear layer's bias, in the layout of its output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.numbers import unpack_bf16
from muse_kernels.hopper.threads import Registers, as_float


@gluon.jit
def load_bias(bias: gl.tensor, word: gl.tensor, PARTS: gl.constexpr) -> Registers:
    """For that word of a row: two BF16 columns', or one in FP32."""
    words = load_global(bias + word * (2 // PARTS), True, (0,))
    return unpack_bf16(words) if PARTS == 1 else (as_float(words[0]),)
