"""What the survey's host and its workers say to each other. Both run only our own code, so they send objects."""

from dataclasses import dataclass, field

from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.records.survey import Cause, SurveyCase, Untimed

LONGEST_MESSAGE = 300


def described(error: BaseException) -> str:
    """In one line. The worker's log has the rest."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:LONGEST_MESSAGE]


@dataclass(frozen=True)
class Task:
    subject: Subject
    seed: int
    without: tuple[str, ...]
    is_timed: bool = False  # otherwise each side is only called, so that it compiles
    lost_peers: dict[str, tuple[Cause, str]] = field(default_factory=dict)  # that ended a worker on this subject

    def untimed(self, load: Load, side: str, kind: Cause, message: str) -> Untimed:
        name = self.subject.name_of(load)
        return Untimed(operator=self.subject.operator, name=name, side=side, kind=kind, message=message)


@dataclass(frozen=True)
class Doing:
    """Says whom to blame if the worker dies."""

    load: Load
    side: str


@dataclass(frozen=True)
class Dying:
    """After an error that may have spoiled the process's use of the GPU."""

    message: str


@dataclass(frozen=True)
class Surveyed:
    load: Load
    cases: list[SurveyCase]
    untimed: list[Untimed]


@dataclass(frozen=True)
class Done:
    pass
