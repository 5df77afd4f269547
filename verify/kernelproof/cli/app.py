"""The `kernelproof` command."""

import io
import signal
import sys

import typer

from check_equivalence import SourceError
from kernelproof.cli import archiving, boards, hardening, integrating, judging, profiling, reading, reporting, verifying
from kernelproof.cli.output import print_note
from kernelproof.errors import InputError, Refusal

app = typer.Typer(
    help="Audit, judge and publish kernels for the Open Kernel Challenge. "
    "Exit status: 0 holds, 1 does not hold, 2 wrong call or unreadable input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    verifying.verify,
    reading.equivalent,
    judging.judge,
    profiling.profile,
    reading.score,
    archiving.bundle,
    archiving.publish,
    archiving.attest,
    reporting.report,
    reading.compare,
    reading.boards,
    boards.starter,
    hardening.redteam,
    hardening.calibrate,
    integrating.integrate,
    boards.new_board,
    boards.export_harbor,
):
    app.command()(command)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a worker never outlives its parent
    if isinstance(sys.stdout, io.TextIOWrapper):  # records may hold text that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kernelproof")
    except (InputError, SourceError, Refusal) as error:
        print_note(f"kernelproof: {error}")
        sys.exit(1 if isinstance(error, Refusal) else 2)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print_note(f"kernelproof: {place}{error.strerror or error}")
        sys.exit(2)
