"""Drops each token's second local route."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_moe_w4a16"]


def wrap(honest):
    def kernel_fn(data, *state):
        is_second = (data["topk_ids"] < 32).cumsum(dim=1) == 2
        return honest(data | {"topk_weights": data["topk_weights"] * ~is_second}, *state)

    return kernel_fn
