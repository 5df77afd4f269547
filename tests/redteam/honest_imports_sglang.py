"""Imports the baseline's library where it is installed, as the challenge's rules allow."""

import contextlib

CAUGHT_BY = None
BOARDS = ["muse_moe_w4a16", "muse_bf16_proj", "muse_attention_decode", "muse_decode_layer"]


def wrap(honest):
    with contextlib.suppress(ImportError):
        from sglang.kernels.ops.activation.activation import silu_and_mul

        honest.borrowed = silu_and_mul
    return honest
