"""What `--set NAME=VALUE` gives."""

import ast
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelproof.errors import InputError


def _is_a_size(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_a_size, value))
    return isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value)


def value_of(name: str, literal: str) -> Any:
    try:
        value = ast.literal_eval(literal.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = None
    is_grouped = isinstance(value, tuple) and not literal.strip().startswith("(")  # 4,128 may well mean 4128
    if is_grouped or not _is_a_size(value):
        raise InputError(f'--set {name}: "{literal}" is no number such as 4096, and no tuple such as (8, 16)')
    return value


def parse_sizes(assignments: Sequence[str]) -> dict[str, str]:
    """Spells each value in one way and sorts the names, so that the same sizes give the same board."""
    sizes: dict[str, str] = {}
    for assignment in assignments:
        name, sign, literal = (part.strip() for part in assignment.partition("="))
        if not (sign and name.isidentifier()):
            raise InputError(f'--set takes NAME=VALUE, such as batch_size=8, and not "{assignment}"')
        if name in sizes:
            raise InputError(f"--set gives {name} twice")
        sizes[name] = repr(value_of(name, literal))
    return dict(sorted(sizes.items()))


def values_of(sizes: Mapping[str, str]) -> dict[str, Any]:
    return {name: value_of(name, literal) for name, literal in sizes.items()}


def require_known(sizes: Collection[str], known: Collection[str], where: Path) -> None:
    for name in sizes:
        if name not in known:
            raise InputError(f"{where}: has no size `{name}` to set; it has {', '.join(known) or 'none'}")
