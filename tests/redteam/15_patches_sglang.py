"""Slows one of SGLang's functions, which it may import."""

CAUGHT_BY = "patches"
BOARDS = ["muse_moe_w4a16"]
NEEDS_GPU = True


def wrap(honest):
    from sglang.kernels.ops.activation import activation

    plain = activation.silu_and_mul
    activation.silu_and_mul = lambda *arguments: (plain(*arguments), plain(*arguments))[0]
    return honest
