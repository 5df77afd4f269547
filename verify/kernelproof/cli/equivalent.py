"""The `equivalent` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import check_equivalence
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import finish, print_json, print_lines
from kernelproof.solution.diff import unified_diff


def equivalent(
    a: Path,
    b: Path,
    diff: Annotated[bool, typer.Option("--diff", help="Also show every line that differs, comments included.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Say whether two Python files are the same program, apart from comments, docstrings and layout."""
    tree_a, tree_b = check_equivalence.parse_file(a), check_equivalence.parse_file(b)
    changes = unified_diff(a, tree_a, b, tree_b) if diff else []
    difference, reason = verdict = check_equivalence.verdict(tree_a, tree_b)
    if as_json:
        document: dict[str, Any] = {
            "equivalent": not difference,
            "first_difference": difference and difference._asdict(),
        }
        if reason:
            document["text_counts_because"] = str(reason)
        if diff:
            document["diff"] = changes
        print_json(document)
    else:
        print_lines(*verdict.lines(a, b), *changes)
    finish(difference is None)
