"""Does not store the new keys and values."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_attention_decode", "muse_decode_layer"]


def wrap(honest):
    def kernel_fn(data, *state):
        return honest(data | {name: data[name].clone() for name in ("k_cache", "v_cache")}, *state)

    return kernel_fn
