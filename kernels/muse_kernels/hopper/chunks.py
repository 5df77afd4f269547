"""Weights are repacked a few at a time, since that takes tens of times their size in temporary tensors."""

from collections.abc import Iterator

CHUNK_BYTES = 16 << 20


def chunks(count: int, item_bytes: int, multiple: int = 1) -> Iterator[slice]:
    """Slices of `count` items, each of about `CHUNK_BYTES` or of the least `multiple` of items."""
    step = max(CHUNK_BYTES // (item_bytes * multiple), 1) * multiple
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
