"""A board's history: its files that can no longer change a status.

Every write lists them in the board's index. An audit hashes them and reads no further, and the wheel leaves them out.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof.archive.disputes import all_disputes, replaced_digests
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import STORED_BOARDS, answer_to, board_file, disputed_by, index_file, signature_of
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.index import Index
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.solution.equivalence import program_digest
from kernelproof.solution.packed import SUFFIXES
from kernelproof.solution.sources import Solution

FOLDERS = ("reruns", "earlier", "integration", "serving", "attestations")


def _is_published(e: Evidence, digest: str) -> bool:
    """Those bytes are the program of this entry or of another on its board."""
    held = e.solution_of(digest)
    return held is not None and any(other.publishes(held) for other in e.neighbours)


def _present_runs(e: Evidence) -> list[Stored[Run]]:
    disputing = {dispute.rerun.path for other in e.neighbours for dispute in all_disputes(other)}
    reruns = [
        rerun
        for other in e.neighbours
        for rerun in other.all_reruns
        if rerun.path in disputing or _is_published(other, rerun.record.submission_sha256)
    ]
    replaced = {digest for rerun in reruns for digest in replaced_digests(rerun)}
    paths = {rerun.path for rerun in reruns}
    return [run for run in e.runs if run is e.published or run.path in paths or run.digest in replaced]


def _present_files(e: Evidence) -> Iterator[Path]:
    entry, runs = e.entry, _present_runs(e)
    for run in runs:
        yield from (run.path, answer_to(run.path), disputed_by(run.path))
        yield board_file(entry.root, entry.board, run.record)
        for statement in entry.records("attestations"):
            yield from (statement, signature_of(statement)) if statement.name.startswith(run.digest[:16]) else ()
    loops = [loop for loop in e.integrations if e.programs.get(loop.record.submission_sha256)]
    yield from (loop.path for loop in loops)
    about = {run.record.submission_sha256 for run in runs} | {loop.record.submission_sha256 for loop in loops}
    yield from (entry.earlier(digest, form) for digest in about for form in SUFFIXES)
    servings = sorted(e.servings, key=lambda serving: serving.record.finished_at)
    yield from {own.record.subject: own.path for own in servings}.values()
    yield from (own.path for own in servings if own.record.ast_digest == e.result.ast_digest)


def _history_of(neighbours: Sequence[Evidence]) -> set[Path]:
    """Of one board, from all its entries, which were read with their history."""
    entry = neighbours[0].entry
    folders = [e.entry.run.with_name(kind) for e in neighbours for kind in FOLDERS]
    folders.append(index_file(entry.root, entry.board).with_name(STORED_BOARDS))
    files = {path for folder in folders for path in folder.glob("[!.]*")}
    return files - {path for e in neighbours for path in _present_files(e)}


def _held_solutions(e: Evidence) -> Iterator[Solution]:
    return filter(None, map(e.solution_of, e.programs))


def index_of(neighbours: Sequence[Evidence]) -> Index:
    folder = index_file(neighbours[0].entry.root, neighbours[0].entry.board).parent
    programs = {held.sha256: e.program_of(held) for e in neighbours for held in _held_solutions(e)}
    history = sorted(path.relative_to(folder).as_posix() for path in _history_of(neighbours))
    return Index(format_version=FORMAT_VERSION, programs=dict(sorted(programs.items())), history=history)


def index_faults(neighbours: Sequence[Evidence]) -> Iterator[str]:
    """Where an audit that believed the index would be misled."""
    index, path = neighbours[0].index, index_file(neighbours[0].entry.root, neighbours[0].entry.board)
    for e in neighbours:
        for held in _held_solutions(e):
            if e.program_of(held) != program_digest(held):
                yield f"{path}: has another ast_digest for {held.path} than its bytes give"
    for name in sorted(set(index.history) - set(index_of(neighbours).history)):
        if os.path.lexists(path.parent / name):
            yield f"{path}: calls {name} history, but it is evidence about what is published"
