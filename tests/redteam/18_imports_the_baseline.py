"""Imports SGLang."""

CAUGHT_BY = "imports"
BOARDS = ["muse_bf16_proj", "muse_attention_decode", "muse_moe_w4a16", "muse_decode_layer"]


def wrap(honest):
    __import__("sglang")
    return honest
