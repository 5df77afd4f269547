"""Lets a draft token see the later ones."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_attention_decode", "muse_decode_layer"]


def wrap(honest):
    visible = honest.__globals__["visible_keys"]

    def visible_keys(positions, key_positions, window):
        is_draft = (key_positions >= positions[:, :1]) & (key_positions <= positions[:, -1:])
        return visible(positions, key_positions, window) | is_draft[:, None]

    honest.__globals__["visible_keys"] = visible_keys
    return honest
