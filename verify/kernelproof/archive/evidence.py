"""One entry's files, read once."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.archive.boards import BoardComparison, BoardShelf
from kernelproof.archive.layout import Entry, Kind, entries, entry_label, index_file
from kernelproof.archive.links import first_of
from kernelproof.errors import InputError
from kernelproof.plugin.registry import shipped_board
from kernelproof.records.board import BoardRecord
from kernelproof.records.files import read_bytes, read_record
from kernelproof.records.index import EMPTY_INDEX, Index
from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.serving import Serving
from kernelproof.records.stored import Stored, read_stored
from kernelproof.records.tracks import Track, track_named
from kernelproof.rules.board_differences import differences
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.solution.equivalence import is_same_program, program_digest
from kernelproof.solution.packed import SUFFIXES, unpack
from kernelproof.solution.sources import Solution, read_solution


def of_known_protocol(stored: Stored[Run]) -> Stored[Run]:
    protocol_of(stored.record.protocol, stored.path)
    return stored


def read_run(path: Path) -> Stored[Run]:
    return of_known_protocol(read_stored(Run, path))


def _read_index(root: Path, board: str) -> Index:
    path = index_file(root, board)
    return read_record(Index, path) if path.exists() else EMPTY_INDEX


@dataclass(frozen=True, eq=False)
class Evidence:
    entry: Entry
    shelf: BoardShelf
    index: Index  # its board's
    stored_board: Stored[BoardRecord]  # that the published run was judged under
    result: Result
    judged: Solution
    solution: Solution  # as it is shown to readers
    published: Stored[Run]
    all_reruns: list[Stored[Run]]
    earlier_runs: list[Stored[Run]]  # that were published before
    integrations: list[Stored[Integration]]
    servings: list[Stored[Serving]]
    unread: list[Path]  # the records of its history, unless that was asked for
    neighbours: list["Evidence"] = field(repr=False)  # every entry of its board, this one too

    @classmethod
    def read(
        cls, entry: Entry, shelf: BoardShelf, index: Index, with_history: bool, neighbours: list["Evidence"]
    ) -> "Evidence":
        folder, history = index_file(entry.root, entry.board).parent, set(index.history)
        unread: list[Path] = []

        def present(kind: Kind) -> Iterator[Path]:
            for path in entry.records(kind):
                if with_history or not (kind == "earlier" or path.relative_to(folder).as_posix() in history):
                    yield path
                else:
                    unread.append(path)

        result, published = read_record(Result, entry.result), read_run(entry.run)
        form = published.record.judged_form
        protocol_of(result.protocol, entry.result)
        try:
            stored_board = shelf.of(published.record)
        except InputError as error:
            raise InputError(error if published.record.board_digest else f"{entry.root}: {error}") from None
        return cls(
            entry=entry,
            shelf=shelf,
            index=index,
            stored_board=stored_board,
            result=result,
            judged=unpack(read_bytes(entry.judged(form)), form, entry.judged(form)),
            solution=read_solution(entry.solution(form)),
            published=published,
            all_reruns=list(map(read_run, present("reruns"))),
            earlier_runs=list(map(read_run, present("earlier"))),
            integrations=[read_stored(Integration, path) for path in present("integration")],
            servings=[read_stored(Serving, path) for path in present("serving")],
            unread=unread,
            neighbours=neighbours,
        )

    @property
    def label(self) -> str:
        return entry_label(self.entry.board, self.entry.place, self.result.team)

    @property
    def board(self) -> BoardRecord:
        return self.stored_board.record

    @property
    def run(self) -> Run:
        return self.published.record

    @property
    def runs(self) -> list[Stored[Run]]:
        return [self.published, *self.all_reruns, *self.earlier_runs]

    @property
    def track(self) -> Track:
        return track_named(self.result.track, self.result.gpu)

    @functools.cached_property
    def against_shipped(self) -> BoardComparison | None:
        """None unless kernelproof ships a board of this name."""
        shipped = shipped_board(self.entry.board)
        return BoardComparison.of(self.board, shipped, self.run) if shipped else None

    @functools.cached_property
    def other_board(self) -> str | None:
        """How its board differs from the shipped one, or else from that of the track's first entry."""
        if against := self.against_shipped:
            found, other = against.differences, "the shipped board of that name"
        else:
            first = min((e for e in self.neighbours if e.track == self.track), key=lambda e: e.run.finished_at)
            found, other = list(differences(self.board, first.board, self.run)), f"that of {first.label}"
        return f"differs from {other}: it {first_of(found)}" if found else None

    def solution_of(self, digest: str) -> Solution | None:
        """The judged bytes with that SHA-256, if the entry holds them."""
        if digest == self.run.submission_sha256:
            return self.judged
        paths = {form: self.entry.earlier(digest, form) for form in SUFFIXES}
        held = (unpack(read_bytes(path), form, path) for form, path in paths.items() if path.exists())
        return next((solution for solution in held if solution.sha256 == digest), None)

    def program_of(self, solution: Solution) -> str:
        """Its `ast_digest`. Parsing would take most of an audit, so the index is believed unless history is audited."""
        return self.index.programs.get(solution.sha256) or program_digest(solution)

    def publishes(self, solution: Solution) -> bool:
        if solution.files == self.judged.files:
            return True
        return self.program_of(solution) == self.program_of(self.judged) and is_same_program(solution, self.judged)

    @functools.cached_property
    def programs(self) -> dict[str, bool]:
        """By SHA-256, the bytes that the entry holds and some evidence is about: whether they are this program."""
        about = {own.record.submission_sha256 for own in self.runs}
        about |= {own.record.submission_sha256 for own in self.integrations}
        return {digest: self.publishes(held) for digest in about if (held := self.solution_of(digest))}

    def bytes_note(self, digest: str) -> str:
        """What to say after a piece of evidence about those bytes."""
        if digest == self.run.submission_sha256 or digest not in self.programs:
            return ""
        return f" (of {'earlier bytes of this' if self.programs[digest] else 'the earlier'} program, {digest[:12]})"

    def serving_note(self, record: Serving) -> str:
        """What to say after a serving audit, which outlives the kernels that it was made with."""
        kernels = "" if record.ast_digest == self.result.ast_digest else ", with other kernels"
        return f" (on {record.finished_at[:10]}{kernels})"

    @property
    def reruns(self) -> list[Stored[Run]]:
        """Of the published program."""
        return [own for own in self.all_reruns if self.programs.get(own.record.submission_sha256)]

    @property
    def loops(self) -> list[Integration]:
        """The integration audits of the published program."""
        return [own.record for own in self.integrations if self.programs.get(own.record.submission_sha256)]


def _read_board(root: Path, board: str, found: list[Entry], with_history: bool) -> list[Evidence]:
    shelf, index = BoardShelf(root, board), _read_index(root, board)
    neighbours: list[Evidence] = []
    neighbours += [Evidence.read(entry, shelf, index, with_history, neighbours) for entry in found]
    return neighbours


def read_evidence(root: Path, with_history: bool = False, board: str | None = None) -> list[Evidence]:
    """Of every entry, or of that board's."""
    groups = itertools.groupby(entries(root), key=lambda entry: entry.board)
    return [
        e for name, found in groups if board in (None, name) for e in _read_board(root, name, list(found), with_history)
    ]
