"""The records of a board that an archive keeps with its runs, and how they compare with the board that ships."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof import PACKAGE
from kernelproof.archive.layout import board_file
from kernelproof.errors import InputError
from kernelproof.plugin.board import CHALLENGE, Board
from kernelproof.plugin.description import describe
from kernelproof.plugin.registry import SHIPPED_PACKAGE, find_board, load_board, plugin_entries
from kernelproof.records import format_2
from kernelproof.records.board import BoardRecord
from kernelproof.records.files import text_digest, validate
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored, read_stored
from kernelproof.rules.board_differences import differences, leniencies
from kernelproof.rules.validity import identity_of


def _board_before_format_3(path: Path, name: str, runs: Sequence[Run]) -> Stored[BoardRecord]:
    """Chosen as those releases chose: a plug-in took a shipped board's place in the records of its own protocol."""
    document = format_2.shipped_boards().get(name, {})
    claims = plugin_entries(name).values() if document.get("suite") != CHALLENGE else ()
    plugin = next((board for board in map(load_board, claims) if board.protocol == runs[0].protocol.name), None)
    if plugin or not document:
        hidden = [identity_of(test) for run in runs for test in run.hidden]
        document = describe(plugin or find_board(name), known=hidden).model_dump(mode="json")
    return Stored(path, document, validate(BoardRecord, document, path))


@dataclass(frozen=True)
class BoardShelf:
    """Every record of one board in the archive at `root`."""

    root: Path
    name: str
    _read: dict[Path, Stored[BoardRecord]] = field(default_factory=dict, compare=False, repr=False)

    def of(self, run: Run, *alike: Run) -> Stored[BoardRecord]:
        """The one that the run was judged under. One that is not stored yet is made to fit the runs `alike` too."""
        path = board_file(self.root, self.name, run)
        if not run.board_digest and not path.exists():
            return _board_before_format_3(path, self.name, [run, *alike])
        if path not in self._read:
            self._read[path] = read_stored(BoardRecord, path)
        return self._read[path]

    def brought_by(self, stored: Stored[Run]) -> Stored[BoardRecord]:
        """For a run that is to be published, which still carries its board."""
        run, path = stored.record, board_file(self.root, self.name, stored.record)
        if run.board is not None and run.board_digest:
            return Stored(path, run.board, validate(BoardRecord, run.board, stored.path))
        if run.board_digest and not path.exists():
            raise InputError(f"{stored.path}: holds no board; publish the record that `kernelproof judge` wrote")
        return self.of(run)


def identity_faults(board: Stored[BoardRecord], run: Run) -> Iterator[str]:
    if run.board_digest not in (None, board.digest):
        yield "its board does not match board_digest"
    if board.record.name != run.problem:
        yield f"its board is {board.record.name}, not {run.problem}"


@dataclass(frozen=True)
class BoardComparison:
    """Of the board that a run was judged under with a present one of the same name."""

    differences: list[str]
    leniencies: list[str]  # that the run enjoyed

    @classmethod
    def of(cls, judged_under: BoardRecord, present: Board, run: Run) -> "BoardComparison":
        record = describe(present, samples=0, known=list(map(identity_of, run.checked)))
        return cls(list(differences(judged_under, record, run)), list(leniencies(record, run)))


def changed_sources(board: BoardRecord) -> list[str]:
    """Those of a shipped board's modules that are no longer the bytes that the run had."""

    def digest(module: str) -> str | None:
        stem = PACKAGE.parent.joinpath(*module.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        return text_digest(file.read_bytes()) if file.is_file() else None

    def is_shipped(module: str) -> bool:
        return f"{module}.".startswith(f"{SHIPPED_PACKAGE}.") and all(map(str.isidentifier, module.split(".")))

    return [module for module, then in board.sources.items() if not is_shipped(module) or digest(module) != then]
