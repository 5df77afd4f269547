"""Gated attention over a paged FP8 cache."""
