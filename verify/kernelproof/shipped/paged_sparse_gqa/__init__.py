"""Grouped-query attention over chosen positions of a paged FP8 cache."""
