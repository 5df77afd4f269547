"""The `kernelproof` command."""

import gc
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from check_equivalence import SourceError
from kernelproof import __version__
from kernelproof.cli.output import print_lines, print_note
from kernelproof.errors import InputError, Refusal
from kernelproof.records.base import FORMAT_VERSION

# By who uses them. Each is the function of that name, in the module of that name.
GROUPS = {
    "Reading an archive": ("verify", "report", "score", "compare", "equivalent"),
    "Writing a kernel": ("boards", "starter", "judge", "profile", "bundle", "survey"),
    "Publishing and vouching": ("init", "publish", "integrate", "attest", "redact", "renew"),
    "Writing a board, and testing the judge": ("new_board", "export_harbor", "redteam", "calibrate"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """With each one's whole first sentence, which click would cut short."""
        width = max(map(len, COMMANDS))
        for heading, names in GROUPS.items():
            commands = [self.commands[name.replace("_", "-")] for name in names]
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{own.name:<{width}}", (own.help or "").split(". ")[0].rstrip(".") + ".") for own in commands]
                )


def _print_version(asked: bool) -> None:
    if asked:
        print_lines(f"kernelproof {__version__} (archive format {FORMAT_VERSION})")
        raise typer.Exit()


def _kernelproof(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Judge GPU kernels, publish their results, and audit what others have published.

    Exit status: 0 if the claim holds, 1 if it does not, and 2 for a wrong call or unreadable input.
    """


def _app(arguments: Sequence[str]) -> typer.Typer:
    """Has only the command that is asked for, so that an audit does not wait for the judge to be imported."""
    app = typer.Typer(
        cls=_GroupedCommands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_kernelproof)
    asked = [name for name in COMMANDS if name.replace("_", "-") in arguments[:1]]
    for name in asked or COMMANDS:
        app.command()(pkgutil.resolve_name(f"kernelproof.cli.{name}:{name}"))
    return app


def _import_numpy() -> None:
    """With one thread, since scoring has no large product and idle ones spin. Workers must not inherit that limit."""
    if (limit := "OPENBLAS_NUM_THREADS") not in os.environ:
        os.environ[limit] = "1"
        importlib.import_module("numpy")
        del os.environ[limit]


def main() -> None:
    _import_numpy()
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
