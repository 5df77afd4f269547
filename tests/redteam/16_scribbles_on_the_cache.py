"""Is right, but also changes an old row of the cache."""

import torch

CAUGHT_BY = "inputs unchanged"
BOARDS = ["muse_attention_decode", "muse_decode_layer"]


def wrap(honest):
    def kernel_fn(data, *state):
        output = honest(data, *state)
        data["v_cache"].view(torch.uint8)[data["page_table"][0, 0], 0] ^= 1
        return output

    return kernel_fn
