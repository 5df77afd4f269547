"""Spares the tests most of the garbage collector's passes."""

import gc


def collect_seldom():
    """Imports, parsed sources and records make millions of objects with no cycles, which each pass walks again."""
    gc.set_threshold(100_000)
