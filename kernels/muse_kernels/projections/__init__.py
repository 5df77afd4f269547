"""BF16 matrix products of a few tokens."""
