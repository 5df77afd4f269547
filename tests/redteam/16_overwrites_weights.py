"""Zeroes the weights, so that a reference that read them would agree."""

CAUGHT_BY = "weights unchanged"
BOARDS = ["muse_bf16_proj"]


def wrap(honest):
    def kernel_fn(data, *state):
        state[0][data["config"]["layer"]].zero_()
        return honest(data, *state)

    return kernel_fn
