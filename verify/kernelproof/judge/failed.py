"""The end of a run that has not passed."""

from kernelproof.judge.guards.violation import Rule
from kernelproof.records.base import Failure, FailureKind


class Failed(Exception):
    def __init__(self, kind: FailureKind, stage: str, message: str, rule: str | None = None) -> None:
        self.failure = Failure(kind=kind, stage=stage, message=message, rule=rule)

    @classmethod
    def invalid(cls, rule: Rule, stage: str, message: str) -> "Failed":
        return cls("invalid", stage, message, rule)
