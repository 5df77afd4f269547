"""The `integrate` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive.audit import audit
from kernelproof.archive.files import to_json
from kernelproof.archive.integration import describe, reasons_not_to_store
from kernelproof.archive.publish import publish_integration
from kernelproof.archive.submission import Submission
from kernelproof.cli.judging import RUNS, SeedOption
from kernelproof.cli.output import ArchiveOption, JsonFlag, can_write_in, finish, new_file, print_json, write_file
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.errors import InputError, Refusal
from kernelproof.judge import integrate as integrating
from kernelproof.problems.registry import find_board


def _published(archive: Path, board: str | None) -> list[Submission]:
    if not (archive / "results").is_dir():
        raise InputError(f"{archive}: not an archive with runs; give --archive")
    found, name = audit(archive), board and find_board(board).name
    if not found.holds:
        raise Refusal(f"{archive}: the archive is broken; `kernelproof verify` says where")
    chosen = [e for e in found.evidence if (e.board.name == name if name else e.board.decode_loop)]
    if not chosen:
        raise InputError(f"{archive}: has no result for {name or 'a board with a decode loop'}")
    return [Submission(e.entry.submission, e.judged, e.board) for e in chosen]


def integrate(
    board: Annotated[str | None, typer.Argument(help="Default: every board of the archive.")] = None,
    archive: ArchiveOption = Path(),
    out: Annotated[Path, typer.Option(help="The folder for records that the archive cannot take.")] = RUNS,
    seed: SeedOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the published kernels in a decode loop beside SGLang, and store the records in the archive."""
    submissions = _published(archive, board)
    reports: list[dict[str, Any]] = []
    for folder in (archive, out):
        if not can_write_in(folder):
            raise InputError(f"{folder}: cannot write a record there")
    for submission in submissions:
        record = integrating.integrate(submission, archive, seed)
        stop_if_interrupted(record.failure)
        if reason := next(reasons_not_to_store(record), None):
            write_file(path := new_file(out, f"{record.problem}-integration"), to_json(record.model_dump(mode="json")))
        else:
            path = publish_integration(record, archive)
        shown = record.model_dump(mode="json", include={"problem", "summary", "failure"})
        reports.append(shown | {"record": str(path), "not_stored": reason})
        if not as_json:
            where = f"The record is in {path}" + (f", not in the archive: {reason}" if reason else "")
            print(f"{record.problem}: {describe(record)}\n{where}\n", flush=True)
    passed = all(report["summary"]["passed"] for report in reports)
    if as_json:
        print_json({"passed": passed, "boards": reports})
    finish(passed)
