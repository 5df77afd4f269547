"""The experts as one persistent, warp-specialised launch that streams their weights."""
