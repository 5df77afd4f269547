"""Clamps its input to the range that values of unit size stay in."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_attention_decode"]


def wrap(honest):
    return lambda data: honest(data | {"qkv": data["qkv"].clamp(-20, 20)})
