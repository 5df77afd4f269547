"""Formats 1 and 2 stored no board with a run. These are the boards that kernelproof shipped then, as documents."""

import functools
import gzip
import json
from pathlib import Path
from typing import Any


@functools.cache
def shipped_boards() -> dict[str, dict[str, Any]]:
    """By name. The file never changes: it is what lets a shipped board change while its old records verify."""
    return json.loads(gzip.decompress(Path(__file__).with_name("format_2_boards.json.gz").read_bytes()))
