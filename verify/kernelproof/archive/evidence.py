"""One entry's files, read once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.layout import Entry, answer_to, disputed_by, entries
from kernelproof.errors import InputError
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import find_board
from kernelproof.records.files import read_bytes, read_record, read_text
from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.serving import Serving
from kernelproof.records.stored import Stored, read_stored
from kernelproof.records.tracks import Track, track_named
from kernelproof.rules.disputes import Dispute, disputes_of
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.solution.equivalence import is_same_program
from kernelproof.solution.packed import SUFFIXES, unpack
from kernelproof.solution.sources import Solution, read_solution


def read_run(path: Path) -> Stored[Run]:
    stored = read_stored(Run, path)
    protocol_of(stored.record.protocol, path)
    return stored


def _earlier_solution(entry: Entry, digest: str) -> Solution | None:
    for form in SUFFIXES:
        if (path := entry.earlier(digest, form)).exists() and (
            old := unpack(read_bytes(path), form, path)
        ).sha256 == digest:
            return old
    return None


@dataclass(frozen=True)
class Evidence:
    entry: Entry
    board: Board
    result: Result
    judged: Solution
    solution: Solution  # as it is shown to readers
    published: Stored[Run]
    all_reruns: list[Stored[Run]]
    earlier_runs: list[Stored[Run]]  # that were published before
    integrations: list[Stored[Integration]]
    servings: list[Stored[Serving]]

    @classmethod
    def read(cls, entry: Entry) -> "Evidence":
        try:
            find_board(entry.board)  # first, because it is the likeliest cause
        except InputError as error:
            raise InputError(f"{entry.root}: {error}") from None
        result, published = read_record(Result, entry.result), read_run(entry.run)
        form = published.record.judged_form
        protocol_of(result.protocol, entry.result)
        return cls(
            entry=entry,
            board=find_board(entry.board),
            result=result,
            judged=unpack(read_bytes(entry.judged(form)), form, entry.judged(form)),
            solution=read_solution(entry.solution(form)),
            published=published,
            all_reruns=list(map(read_run, entry.records("reruns"))),
            earlier_runs=list(map(read_run, entry.records("earlier"))),
            integrations=[read_stored(Integration, path) for path in entry.records("integration")],
            servings=[read_stored(Serving, path) for path in entry.records("serving")],
        )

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
    def programs(self) -> dict[str, bool]:
        """By SHA-256, the bytes that the archive holds and some evidence is about: whether they are this program."""
        about = {own.record.submission_sha256 for own in self.runs} | {
            own.record.submission_sha256 for own in self.integrations
        }
        earlier = {digest: _earlier_solution(self.entry, digest) for digest in about - {self.run.submission_sha256}}
        return {digest: is_same_program(old, self.judged) for digest, old in earlier.items() if old} | {
            self.run.submission_sha256: True
        }

    def bytes_note(self, digest: str) -> str:
        """What to say after a piece of evidence about those bytes."""
        if digest == self.run.submission_sha256 or digest not in self.programs:
            return ""
        return f" (of earlier bytes of {'this' if self.programs[digest] else 'another'} program, {digest[:12]})"

    @property
    def reruns(self) -> list[Stored[Run]]:
        """Of the published program."""
        return [own for own in self.all_reruns if self.programs.get(own.record.submission_sha256)]

    @property
    def loops(self) -> list[Integration]:
        """Likewise."""
        return [own.record for own in self.integrations if self.programs.get(own.record.submission_sha256)]

    def _beside_reruns(self, file_of: Callable[[Path], Path]) -> dict[Path, str]:
        return {own.path: read_text(file_of(own.path)).strip() for own in self.reruns if file_of(own.path).exists()}

    @functools.cached_property
    def disputes(self) -> list[Dispute]:
        runs = {own.digest: own for own in self.earlier_runs}
        before = {path: runs[digest] for path, digest in self._beside_reruns(disputed_by).items() if digest in runs}
        return list(disputes_of(self.result, self.published, self.reruns, self._beside_reruns(answer_to), before))


def read_evidence(root: Path) -> list[Evidence]:
    return list(map(Evidence.read, entries(root)))
