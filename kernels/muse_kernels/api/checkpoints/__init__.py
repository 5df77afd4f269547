"""Reads 4-bit experts from checkpoints, as people publish them."""
