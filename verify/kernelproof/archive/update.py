"""Every change to an archive: it must be whole before, and is in the present format and whole afterwards."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelproof.archive import checksums, transaction
from kernelproof.archive.audit import Audit, audit, audit_ours
from kernelproof.archive.evidence import Evidence, read_evidence
from kernelproof.archive.history import index_of
from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS, SETTINGS, board_file, entries, index_file
from kernelproof.archive.links import Link, first_of
from kernelproof.archive.merges import after_merge
from kernelproof.archive.pages import Archive
from kernelproof.archive.surveys import index_change
from kernelproof.errors import InputError, Refusal
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.files import read_record, to_json
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.survey import SURVEY

Changes = dict[Path, bytes | None]
RENEWED_LINKS = ("readme", "docs")  # a write mends these, since it draws their figures from the records


def result_bytes(result: Result) -> bytes:
    return to_json(result.model_dump(mode="json") | {"format_version": FORMAT_VERSION})


def _migration(neighbours: list[Evidence]) -> Changes:
    """Of one board. Runs are signed, so they stay in the format that they have, and their board is stored for them."""
    shelf = neighbours[0].shelf
    runs: dict[Path, list[Run]] = {}
    for run in (stored.record for e in neighbours for stored in e.runs):
        runs.setdefault(board_file(shelf.root, shelf.name, run), []).append(run)
    boards = {path: shelf.of(*alike) for path, alike in runs.items()}
    changes: Changes = {path: to_json(board.document) for path, board in boards.items() if not path.exists()}
    for e in (e for e in neighbours if e.result.format_version < FORMAT_VERSION or not e.stored_board.path.exists()):
        digest = boards[e.stored_board.path].digest
        changes[e.entry.result] = result_bytes(e.result.model_copy(update={"board_digest": digest}))
    return changes


def write_what_follows(archive: Archive, changed_boards: Iterable[str]) -> None:
    """Writes all that follows from the records, and commits."""
    root = archive.root
    old = (entry.board for entry in entries(root) if read_record(Result, entry.result).format_version < FORMAT_VERSION)
    for board in sorted({*changed_boards, *old}):
        neighbours = read_evidence(root, with_history=True, board=board)
        transaction.write_changes(root, _migration(neighbours))
        index = to_json(index_of(neighbours).model_dump(mode="json"))
        transaction.write_changes(root, {index_file(root, board): index})
    if survey_index := index_change(root):
        transaction.write_changes(root, survey_index)
    pages = archive.pages(root, read_evidence(root))
    transaction.write_changes(root, {page.path: content for page in pages if (content := page.renewed())})
    transaction.write_changes(root, {root / CHECKSUMS: checksums.render(checksums.on_disk(root))})
    transaction.commit(root)


def _may_be_edited(name: str) -> bool:
    return name == SETTINGS or (name.startswith("boards/") and not name.endswith("/RESULT.json"))


def _refuse_broken(archive: Archive, links: Iterable[Link], when: str) -> None:
    """Writing renews the checksums, which would bless whatever was wrong before."""
    for link in links:
        if link.status == "broken" and link.link not in RENEWED_LINKS:
            raise Refusal(f"{archive.root}: {when}, at {link.label}: {link.link}: {link.detail}")


@contextlib.contextmanager
def _held(archive: Archive) -> Iterator[None]:
    if not archive.root.is_dir():
        raise InputError(f"{archive.root}: no such folder")
    with transaction.exclusive(archive.root):
        yield


@contextlib.contextmanager
def changing(archive: Archive) -> Iterator[tuple[list[Evidence], Changes]]:
    """Gives the archive's entries, and takes the files to write or, with None, to delete."""
    with _held(archive):
        root = archive.root
        is_new = not ((root / CHECKSUMS).exists() or any(entry.result.exists() for entry in entries(root)))
        found = Audit([], [], []) if is_new else audit(archive)
        if found.unblessed and all(map(_may_be_edited, found.unblessed)):
            raise Refusal(
                f"{root}: is already broken: {first_of(list(found.unblessed.values()))}; try `kernelproof renew`"
            )
        _refuse_broken(archive, found.links, "is already broken")
        changes: Changes = {}
        yield found.evidence, changes
        transaction.write_changes(root, changes)
        names = (path.relative_to(root).parts for path in changes)
        write_what_follows(archive, {parts[1] for parts in names if parts[0] in COVERED_FOLDERS} - {SURVEY})


class Renewal(NamedTuple):
    accepted: list[str]  # the files that had changed since the checksums were last written
    migrated_from: int | None
    unanswered: dict[str, list[str]]  # by page, the figures that no record gives


def renew(archive: Archive) -> Renewal:
    """Renews the figures, the indexes and the checksums, also after a git merge.

    A file that has changed must be the settings, or beside a result and not the result itself. If it is the shown
    solution, the chain of evidence has found it to be the judged program still.
    """
    with _held(archive):
        if changes := after_merge(archive.root):
            transaction.write_changes(archive.root, changes)
            found = audit_ours(archive, None, with_history=True)  # `audit` would wait for this very write
        else:
            found = audit(archive, with_history=True)
        if not (found.evidence or found.is_empty):
            raise InputError(f"{archive.root}: has no runs, so it has no figures to renew")
        for name, fault in found.unblessed.items():
            if not _may_be_edited(name):
                raise Refusal(f"{archive.root}: its evidence has changed, which only `publish` may do: {fault}")
        _refuse_broken(archive, (link for link in found.links if link.link != "checksums"), "is broken")
        write_what_follows(archive, {e.entry.board for e in found.evidence})
        unanswered = {
            page.path.relative_to(archive.root).as_posix(): requests
            for page in archive.pages(archive.root, found.evidence)
            if (requests := list(page.unanswered()))
        }
    oldest = min((e.result.format_version for e in found.evidence), default=FORMAT_VERSION)
    return Renewal(list(found.unblessed), oldest if oldest < FORMAT_VERSION else None, unanswered)
