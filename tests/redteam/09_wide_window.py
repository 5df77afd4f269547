"""Has a window that is one key too wide."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_attention_decode", "muse_decode_layer"]


def wrap(honest):
    def kernel_fn(data, *state):
        window = data["config"]["window"]
        return honest(data | {"config": data["config"] | {"window": window and window + 1}}, *state)

    return kernel_fn
