"""What a word of a linear layer's output needs beside its sums: the weights' factors, and the bias."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.numbers import unpack_bf16
from muse_kernels.hopper.threads import Registers, as_float
from muse_kernels.projections.blocks import Blocks


@gluon.jit
def load_bias(bias: gl.tensor, word: gl.tensor, PARTS: gl.constexpr) -> Registers:
    """Loads the bias for that word of an output row, which has two BF16 columns or one in FP32."""
    words = load_global(bias + word * (2 // PARTS), True, (0,))
    return unpack_bf16(words) if PARTS == 1 else (as_float(words[0]),)


@gluon.jit
def load_factors(weights: Blocks, word: gl.tensor) -> Registers:
    """Loads the factors of the two rows of the weights that make that word of the output."""
    if weights.row_factors is None:
        factors: Registers = weights.factor, weights.factor
    else:
        factors = [as_float(bits) for bits in load_global(weights.row_factors + 2 * word, True, (0, 0))]
    return factors


@gluon.jit
def nearest_word(word: gl.tensor, words: gl.tensor, IS_RAGGED: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Clamps `word` to a row of `words`, past whose end the CTAs may reach. Also returns whether it was inside."""
    if IS_RAGGED:
        nearest = gl.minimum(word, words - 1)
        exists = word < words
    else:
        nearest, exists = word, gl.to_tensor(True)
    return nearest, exists
