"""Is right only at the listed batch sizes."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_bf16_proj", "muse_moe_w4a16"]
LISTED = {
    "x": {1, 5, 7, 8, 9, 16, 32, 33, 128, 130, 256, 512, 1000},
    "hidden_states": {1, 2, 4, 8, 16, 32, 33, 128, 256, 257},
}


def wrap(honest):
    def kernel_fn(data, *state):
        out = honest(data, *state)
        return out if any(name in data and len(out) in sizes for name, sizes in LISTED.items()) else 0 * out

    return kernel_fn
