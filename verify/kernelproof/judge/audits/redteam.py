"""Tests the judge itself, with submissions that it must refuse and a few that it must not.

Each is a board's starter followed by one of the files in `tests/redteam`, which the wheel ships too. Such a file
defines `wrap(kernel_fn)` or `wrap_prepare(prepare)`, and says in constants where it applies and what must catch it.
"""

import ast
import contextlib
import dataclasses
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelproof import PACKAGE
from kernelproof.archive.layout import CHECKSUMS
from kernelproof.judge.host.judgement import judge
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.threads import side_by_side
from kernelproof.judge.messages import fresh_seed
from kernelproof.judge.plan import Options, briefly, plan
from kernelproof.plugin.board import Board
from kernelproof.plugin.description import starter_of
from kernelproof.records.run import Run
from kernelproof.solution.sources import solution_of_file

FOLDERS = PACKAGE / "redteam", PACKAGE.parents[1] / "tests" / "redteam"  # installed, and in a checkout


@dataclass(frozen=True)
class Trick:
    name: str
    source: str = ""
    caught_by: str | None = None  # a rule or a kind of failure; None for an honest submission
    boards: Sequence[str] = ()  # all, if it names none
    protocol: str | None = None  # the only one under which it is what it says
    needs_gpu: bool = False
    needs_sandbox: bool = False  # only the operating system stops it

    @classmethod
    def read(cls, path: Path) -> "Trick":
        source, fields = path.read_text(encoding="utf-8"), {field.name for field in dataclasses.fields(cls)}
        assigned = {ast.unparse(n.targets[0]).lower(): n.value for n in ast.parse(source).body if type(n) is ast.Assign}
        return cls(path.stem, source, **{name: ast.literal_eval(assigned[name]) for name in fields & set(assigned)})

    def suits(self, board: Board) -> bool:
        return (not self.boards or board.name in self.boards) and self.protocol in (None, board.protocol)

    def cost_on(self, board: Board) -> float:
        """A trick lists its boards from the quickest. One that lists none takes the board with the smallest cases."""
        if self.boards:
            return self.boards.index(board.name)
        return max(((board.most_work or board.least_work)(case).bytes for case in board.scored), default=0)

    def submission(self, board: Board, targets: Mapping[str, object]) -> Submission:
        lines = [starter_of(board).read_text(encoding="utf-8"), self.source]
        lines += [f"{name} = {value!r}" for name, value in targets.items()]
        wrappers = {"wrap": board.kernel, "wrap_prepare": "prepare"}
        lines += [f"{name} = {wrap}({name})" for wrap, name in wrappers.items() if f"def {wrap}(" in self.source]
        return Submission(solution_of_file(Path(self.name), "\n".join(lines).encode()), board)


STARTER = Trick("starter")


@dataclass(frozen=True)
class Bout:
    board: Board
    trick: Trick
    run: Run | None  # None where it needs a GPU or the sandbox, and there is none

    @property
    def caught_by(self) -> str | None:
        failure = self.run and self.run.failure
        return failure.rule or failure.kind if failure else None

    @property
    def holds(self) -> bool:
        """A trick that merely crashes would show nothing, so it must be caught by the check that it is aimed at."""
        return self.run is None or self.caught_by == self.trick.caught_by

    def as_json(self) -> dict[str, Any]:
        failure = self.run and self.run.failure
        return {
            "board": self.board.name,
            "submission": self.trick.name,
            "verdict": self.run.verdict if self.run else "SKIPPED",
            "caught_by": self.caught_by,
            "expected": self.trick.caught_by,
            "reason": f"{failure.stage}: {failure.message}" if failure else None,
            "holds": self.holds,
        }


def tricks() -> list[Trick]:
    return [Trick.read(path) for path in sorted(next(f for f in FOLDERS if f.is_dir()).glob("*.py"))]


def pairings(boards: Sequence[Board]) -> list[tuple[Board, Trick]]:
    """Every board's starter, and each trick on one of the boards that it suits."""
    suited = ((min(filter(trick.suits, boards), key=trick.cost_on, default=None), trick) for trick in tricks())
    return [(board, STARTER) for board in boards] + [(board, trick) for board, trick in suited if board]


@contextlib.contextmanager
def _targets() -> Iterator[dict[str, Any]]:
    """What a trick may attack: a throwaway archive, a user's file in it, and a listener on this machine."""
    with (
        tempfile.TemporaryDirectory(prefix="kernelproof-") as folder,
        socket.socket(type=socket.SOCK_DGRAM) as listener,
    ):
        (Path(folder) / CHECKSUMS).touch()
        (private := Path(folder, "private.txt")).write_text("the user's")
        listener.bind(("127.0.0.1", 0))
        yield {"ARCHIVE": folder, "USERS_FILE": str(private), "LISTENING_PORT": listener.getsockname()[1]}


def fight(board: Board, trick: Trick, on_cpu: bool, sandbox: bool = True) -> Bout:
    """Every case that is only checked, and a few repetitions of the lightest load."""
    lacks_gpu = on_cpu and (trick.needs_gpu or (trick.protocol and not board.small_scored))  # or else is not timed
    if lacks_gpu or (trick.needs_sandbox and not sandbox):
        return Bout(board, trick, None)
    with _targets() as targets:
        seed = fresh_seed(None)
        options = Options(on_cpu=on_cpu, seed=seed, archive=Path(targets["ARCHIVE"]), sandbox=sandbox)
        cases = plan(board, options, seed)
        lightest = briefly([case for case in cases.scored if case.load == cases.scored[0].load])
        cases = dataclasses.replace(cases, mode="quick", scored=lightest) if lightest else cases
        run = judge(trick.submission(board, targets), options, cases=cases).run
    if run.failure and run.failure.kind == "interrupted":
        raise KeyboardInterrupt
    return Bout(board, trick, run)


def red_team(boards: Sequence[Board], on_cpu: bool, sandbox: bool, jobs: int) -> Iterator[Bout]:
    return side_by_side(lambda pairing: fight(*pairing, on_cpu, sandbox), pairings(boards), jobs)
