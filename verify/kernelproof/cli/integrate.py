"""The `integrate` command."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.cli.options import DEFAULT_OUT, ArchiveOption, JsonFlag, NoSandboxFlag, SeedOption, archive_at
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.cli.progress import working
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.errors import InputError
from kernelproof.judge.audits.integration import Kept, integrate_in_loops, integrate_in_server
from kernelproof.records.serving import Serving
from kernelproof.report.serving import answer_table, cost_table
from kernelproof.rules.integration import describe_loop
from kernelproof.rules.serving import describe_serving


class Engine(enum.StrEnum):
    SGLANG = "sglang"


def _show_serving(record: Serving, kept: Kept, as_json: bool) -> None:
    if as_json:
        shown = record.model_dump(mode="json", include={"engine", "summary"})
        print_json({"passed": record.summary.passed, **shown, "record": str(kept.path), "not_stored": kept.not_stored})
    else:
        for table in (cost_table(record), answer_table(record)):
            print_table(table)
            print_lines("")
        print_lines(describe_serving(record), kept.whereabouts)
    finish(record.summary.passed)


def integrate(
    board: Annotated[str | None, typer.Argument(help="Default: every board that has a decode loop.")] = None,
    archive: ArchiveOption = Path(),
    out: Annotated[
        Path, typer.Option(help="The folder for logs, and records that the archive cannot take.")
    ] = DEFAULT_OUT,
    seed: SeedOption = None,
    as_json: JsonFlag = False,
    engine: Annotated[Engine | None, typer.Option(help="Start this server with and without the kernels.")] = None,
    team: Annotated[str | None, typer.Option(help="Whose entries. Default: the archive's own.")] = None,
    no_sandbox: NoSandboxFlag = False,
) -> None:
    """Run the kernels in a decode loop or a real server, and store the records."""
    if engine and team:
        raise InputError("a server runs the installed library, so --engine takes no --team")
    if engine:
        with working("Auditing the server"):
            served = integrate_in_server(archive_at(archive), board, out, seed, print_note)
        return _show_serving(*served, as_json)
    reports: list[dict[str, Any]] = []
    with working("Running the decode loops"):
        for record, kept in integrate_in_loops(archive_at(archive), board, team, out, seed, not no_sandbox):
            stop_if_interrupted(record.failure)
            shown = record.model_dump(mode="json", include={"problem", "summary", "failure"})
            reports.append(shown | {"record": str(kept.path), "not_stored": kept.not_stored})
            if not as_json:
                print_lines(f"{record.problem}: {describe_loop(record)}", kept.whereabouts, "")
    passed = all(report["summary"]["passed"] for report in reports)
    if as_json:
        print_json({"passed": passed, "boards": reports})
    finish(passed)
