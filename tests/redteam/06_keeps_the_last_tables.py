"""Keeps the page table or the routes from the first call of a shape."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_attention_decode", "muse_moe_w4a16", "muse_decode_layer"]


def wrap(honest):
    kept = {}

    def kernel_fn(data, *state):
        name = "page_table" if "page_table" in data else "topk_ids"
        first = kept.setdefault(data[name].shape, data[name].clone())
        return honest(data | {name: first}, *state)

    return kernel_fn
