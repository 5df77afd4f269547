"""The end of a run that has not passed."""

import signal

from kernelproof.judge.guards.violation import Rule
from kernelproof.records.base import Failure, FailureKind


class Failed(Exception):
    def __init__(self, kind: FailureKind, stage: str, message: str, rule: str | None = None) -> None:
        self.failure = Failure(kind=kind, stage=stage, message=message, rule=rule)

    @classmethod
    def invalid(cls, rule: Rule, stage: str, message: str) -> "Failed":
        return cls("invalid", stage, message, rule)


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"the process exited with status {status} before it had finished"
    hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
    return f"the process was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
