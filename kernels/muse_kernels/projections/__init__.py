"""Skinny BF16 matrix products."""
