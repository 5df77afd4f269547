"""A broken rule, which makes a run INVALID."""

from collections.abc import Callable
from typing import Literal, NoReturn

# The checks by the names that records and `redteam` give them. docs/threats.md describes each.
Rule = Literal[
    "channel",
    "code digest",
    "files",
    "frames",
    "fresh outputs",
    "guard bands",
    "imports",
    "inputs unchanged",
    "network",
    "parent's clock",
    "patches",
    "persisting L2",
    "plain source",
    "plain tensors",
    "processes",
    "threads",
    "weights unchanged",
]


class Violation(Exception):
    def __init__(self, rule: Rule, message: str) -> None:
        super().__init__(message)
        self.rule = rule


Refuse = Callable[[Violation], NoReturn]  # ends the process, because the submission could catch an exception
