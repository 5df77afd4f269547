"""Weights are repacked a few at a time, since that takes tens of times their size in temporary tensors."""

from collections.abc import Iterator

CHUNK_BYTES = 16 << 20


def chunks(count: int, item_bytes: int, multiple: int = 1) -> Iterator[slice]:
    """Cuts `count` items into slices of about `CHUNK_BYTES`. All but the last have a multiple of `multiple` items."""
    step = max(CHUNK_BYTES // (item_bytes * multiple), 1) * multiple
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
