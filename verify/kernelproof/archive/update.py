"""Every change to an archive: it must be whole before, and is in the present format and whole afterwards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kernelproof.archive import checksums, transaction
from kernelproof.archive.audit import audit
from kernelproof.archive.evidence import Evidence, read_evidence
from kernelproof.archive.layout import CHECKSUMS, entries
from kernelproof.archive.pages import Archive
from kernelproof.errors import InputError, Refusal
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.files import read_record, to_json
from kernelproof.records.result import Result

Changes = dict[Path, bytes | None]


def result_bytes(result: Result) -> bytes:
    return to_json(result.model_dump(mode="json") | {"format_version": FORMAT_VERSION})


def renew(archive: Archive) -> None:
    """Writes all that follows from the records, and commits. Runs are signed, so they stay in the format they have."""
    root = archive.root
    results = {entry.result: read_record(Result, entry.result) for entry in entries(root)}
    if old := {path: result_bytes(own) for path, own in results.items() if own.format_version < FORMAT_VERSION}:
        transaction.write_changes(root, old)
    pages = archive.pages(root, read_evidence(root))
    if stale := {page.path: page.renewed() for page in pages if not (page.path.exists() and page.is_current())}:
        transaction.write_changes(root, stale)
    transaction.write_changes(root, {root / CHECKSUMS: checksums.render(checksums.on_disk(root))})
    transaction.commit(root)


def _require_whole(archive: Archive) -> list[Evidence]:
    """Writing renews the checksums, which would bless whatever was wrong before."""
    if not ((archive.root / CHECKSUMS).exists() or any(entry.result.exists() for entry in entries(archive.root))):
        return []
    found = audit(archive)
    for link in found.links:
        if link.status == "broken":
            raise Refusal(f"{archive.root}: is already broken, at {link.label}: {link.link}: {link.detail}")
    return found.evidence


@contextlib.contextmanager
def changing(archive: Archive) -> Iterator[tuple[list[Evidence], Changes]]:
    """Gives the archive's entries, and takes the files to write or, with None, to delete."""
    if not archive.root.is_dir():
        raise InputError(f"{archive.root}: no such folder")
    with transaction.exclusive(archive.root):
        changes: Changes = {}
        yield _require_whole(archive), changes
        transaction.write_changes(archive.root, changes)
        renew(archive)
