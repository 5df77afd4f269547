"""Audits an archive's published kernels outside their boards, and stores the records."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelproof.archive.audit import audit
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry
from kernelproof.archive.outputs import can_write_in, new_file, write_file
from kernelproof.archive.pages import Archive
from kernelproof.archive.publication import publish_integration, publish_serving
from kernelproof.errors import InputError, Refusal
from kernelproof.judge.audits.decode_loop.host import integrate
from kernelproof.judge.audits.serving.audit import Request, audit_serving
from kernelproof.judge.audits.serving.engines import ENGINES
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.plan import Options
from kernelproof.plugin.registry import find_board
from kernelproof.records.files import to_json
from kernelproof.records.integration import Integration
from kernelproof.records.serving import Serving
from kernelproof.records.tracks import CPU
from kernelproof.rules.integration import reasons_not_to_store
from kernelproof.rules.serving import SERVED_BOARD, reasons_not_to_store_serving


class Kept(NamedTuple):
    path: Path
    not_stored: str | None  # why that is not in the archive

    @property
    def whereabouts(self) -> str:
        reason = f", not in the archive: {self.not_stored}" if self.not_stored else ""
        return f"The record is in {self.path}{reason}"


def _published(archive: Archive, out: Path, board: str | None, team: str | None) -> list[Evidence]:
    """The archive's own entries, or else that team's."""
    if not (archive.root / "results").is_dir():
        raise InputError(f"{archive.root}: not an archive with runs; give --archive")
    found, name = audit(archive), board and find_board(board).name
    if not found.holds:
        raise Refusal(f"{archive.root}: the archive is broken; `kernelproof verify` says where")
    of_team = (e for e in found.evidence if (e.result.team == team and e.track != CPU if team else not e.entry.place))
    if not (chosen := [e for e in of_team if (e.board.name == name if name else e.board.has_decode_loop)]):
        raise InputError(f"{archive.root}: has no result for {name or 'a board with a decode loop'}")
    for folder in (archive.root, out):
        if not can_write_in(folder):
            raise InputError(f"{folder}: cannot write a record there")
    return chosen


def integrate_in_loops(
    archive: Archive, board: str | None, team: str | None, out: Path, seed: int | None, sandbox: bool
) -> Iterator[tuple[Integration, Kept]]:
    options = Options(seed=seed, archive=archive.root, sandbox=sandbox)
    for e in _published(archive, out, board, team):
        record = integrate(
            Submission(dataclasses.replace(e.judged, path=e.solution.path), find_board(e.board.name)), options
        )
        if reason := next(reasons_not_to_store(record, e.track), None):
            write_file(path := new_file(out, f"{record.problem}-integration"), to_json(record.model_dump(mode="json")))
        else:
            path = publish_integration(record, archive, e.entry)
        yield record, Kept(path, reason)


def integrate_in_server(
    request: Request, archive: Archive, out: Path, seed: int | None, note: Callable[[str], None]
) -> tuple[Serving, Kept]:
    """A team that measures its own gain needs no archive, and then gets the record in `out`."""
    request.check()
    if has_place := Entry(archive.root, SERVED_BOARD).run.is_file():
        _published(archive, out, SERVED_BOARD, None)
    elif not can_write_in(out):
        raise InputError(f"{out}: cannot write a record there")
    engine = ENGINES[request.engine].installed()
    request.check_release(engine)
    out.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="serving-", dir=out))
    record = audit_serving(request, engine, logs.absolute(), seed, note)
    write_file(path := logs / "serving.json", to_json(record.model_dump(mode="json")))
    reason = next(reasons_not_to_store_serving(record), None)
    if request.options:  # which could slow the stock server, and may name a path or a token
        reason = "the server had options of yours"
    if not has_place:
        reason = f"{archive.root.absolute()} is no archive with a result for {SERVED_BOARD}"
    return record, Kept(path if reason else publish_serving(record, archive), reason)
