"""Ordinary grouped-query attention over a paged cache, for decoding and verifying."""
