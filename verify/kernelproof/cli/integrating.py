"""The `integrate` command."""

import enum
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive.audit import audit
from kernelproof.archive.publish import publish_integration, publish_serving
from kernelproof.boards.registry import find_board
from kernelproof.cli.judging import RUNS, SeedOption
from kernelproof.cli.output import (
    ArchiveOption,
    JsonFlag,
    can_write_in,
    finish,
    new_file,
    print_json,
    print_lines,
    print_note,
    print_table,
    write_file,
)
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.errors import InputError, Refusal
from kernelproof.judge.audits.decode_loop import host as integrating
from kernelproof.judge.audits.serving.audit import audit_serving, installed_engine
from kernelproof.judge.host.submission import Submission
from kernelproof.records.files import to_json
from kernelproof.report.serving import answer_table, cost_table
from kernelproof.rules.integration import describe, reasons_not_to_store
from kernelproof.rules.serving import SERVED_BOARD, describe_serving, reasons_not_to_store_serving


class Engine(enum.StrEnum):
    SGLANG = "sglang"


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


def _where(path: Path, reason: str | None) -> str:
    return f"The record is in {path}" + (f", not in the archive: {reason}" if reason else "")


def _integrate_in_server(archive: Path, out: Path, seed: int | None, as_json: bool) -> None:
    engine = installed_engine()
    out.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="serving-", dir=out))
    record = audit_serving(engine, logs.absolute(), seed, print_note)
    write_file(path := logs / "serving.json", to_json(record.model_dump(mode="json")))
    if not (reason := next(reasons_not_to_store_serving(record), None)):
        path = publish_serving(record, archive)
    if as_json:
        shown = record.model_dump(mode="json", include={"engine", "summary"})
        print_json({"passed": record.summary.passed, **shown, "record": str(path), "not_stored": reason})
    else:
        for table in (cost_table(record), answer_table(record)):
            print_table(table)
            print()
        print_lines(describe_serving(record), _where(path, reason))
    finish(record.summary.passed)


def integrate(
    board: Annotated[str | None, typer.Argument(help="Default: every board of the archive.")] = None,
    archive: ArchiveOption = Path(),
    out: Annotated[Path, typer.Option(help="The folder for logs, and records that the archive cannot take.")] = RUNS,
    seed: SeedOption = None,
    as_json: JsonFlag = False,
    engine: Annotated[Engine | None, typer.Option(help="Start this server with and without the kernels.")] = None,
) -> None:
    """Run the kernels in a decode loop beside SGLang's, or in a real server, and store the records in the archive."""
    if engine and board and find_board(board).name != SERVED_BOARD:
        raise InputError(f"a server runs all the kernels together, so --engine takes no board but {SERVED_BOARD}")
    submissions = _published(archive, SERVED_BOARD if engine else board)
    reports: list[dict[str, Any]] = []
    for folder in (archive, out):
        if not can_write_in(folder):
            raise InputError(f"{folder}: cannot write a record there")
    if engine:
        return _integrate_in_server(archive, out, seed, as_json)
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
            print_lines(f"{record.problem}: {describe(record)}", _where(path, reason), "")
    passed = all(report["summary"]["passed"] for report in reports)
    if as_json:
        print_json({"passed": passed, "boards": reports})
    finish(passed)
