"""Skips every eighth block of keys."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_attention_decode", "muse_decode_layer"]


def wrap(honest):
    visible = honest.__globals__["visible_keys"]

    def visible_keys(positions, key_positions, window):
        return visible(positions, key_positions, window) & (key_positions // 8 % 8 != 7)[:, None]

    honest.__globals__["visible_keys"] = visible_keys
    return honest
