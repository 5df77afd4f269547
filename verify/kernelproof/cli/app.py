"""The `kernelproof` command."""

import gc
import io
import pkgutil
import signal
import sys
from collections.abc import Sequence

import typer

from check_equivalence import SourceError
from kernelproof.cli.output import print_note
from kernelproof.errors import InputError, Refusal

# Each is the function of that name, in the module of that name.
COMMANDS = (
    "verify",
    "equivalent",
    "redact",
    "judge",
    "profile",
    "score",
    "bundle",
    "publish",
    "renew",
    "attest",
    "report",
    "compare",
    "boards",
    "starter",
    "redteam",
    "calibrate",
    "integrate",
    "survey",
    "new_board",
    "export_harbor",
)


def _kernelproof() -> None:
    """Audit, judge and publish kernels for the Open Kernel Challenge.

    Exit status: 0 holds, 1 does not hold, 2 wrong call or unreadable input.
    """


def _app(arguments: Sequence[str]) -> typer.Typer:
    """Has only the command that is asked for, so that an audit does not wait for the judge to be imported."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_kernelproof)
    asked = [name for name in COMMANDS if name.replace("_", "-") in arguments[:1]]
    for name in asked or COMMANDS:
        app.command()(pkgutil.resolve_name(f"kernelproof.cli.{name}:{name}"))
    return app


def main() -> None:
    gc.set_threshold(100_000)  # syntax trees are many objects with no cycles, which the collector would walk in vain
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a worker never outlives its parent
    if isinstance(sys.stdout, io.TextIOWrapper):  # records may hold text that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _app(sys.argv[1:])(prog_name="kernelproof")
    except (InputError, SourceError, Refusal) as error:
        print_note(f"kernelproof: {error}")
        sys.exit(1 if isinstance(error, Refusal) else 2)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print_note(f"kernelproof: {place}{error.strerror or error}")
        sys.exit(2)
