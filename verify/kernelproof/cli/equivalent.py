"""The `equivalent` command."""

from pathlib import Path

import check_equivalence
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import finish, print_json


def equivalent(a: Path, b: Path, as_json: JsonFlag = False) -> None:
    """Say whether two Python files are the same program, apart from comments, docstrings and layout."""
    difference = check_equivalence.first_difference(check_equivalence.parse_file(a), check_equivalence.parse_file(b))
    if as_json:
        print_json({"equivalent": difference is None, "first_difference": difference and difference._asdict()})
    else:
        print(check_equivalence.describe(difference, a, b))
    finish(difference is None)
