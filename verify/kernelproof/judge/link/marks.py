"""One word of shared memory, through which the worker sees a timed call start and end by its own clock."""

import mmap
import os
from collections.abc import Callable
from time import perf_counter_ns
from typing import NamedTuple

CLEAR, AWAKE, STARTED, ENDED, HANDED_OVER = range(5)  # in the order in which the word takes them
PAGE_BYTES = mmap.PAGESIZE
READS_BETWEEN_QUESTIONS = 20_000  # about two milliseconds
LONGEST_CLEAR_LOOK_NS = 2500


class Moment(NamedTuple):
    """It came between these two. They lie under a microsecond apart, unless the watcher lost its core."""

    earliest_ns: int
    latest_ns: int


class Reading(NamedTuple):
    """A sample, and the least and the most time that the worker's own clock allows for it."""

    ns: int
    least_ns: int
    most_ns: int

    @classmethod
    def trusted(cls, ns: int) -> "Reading":
        return cls(ns, ns, ns)

    @property
    def middle_ns(self) -> float:
        return (self.least_ns + self.most_ns) / 2

    @property
    def is_clear(self) -> bool:
        """The worker was watching at both marks."""
        return self.most_ns - self.least_ns <= LONGEST_CLEAR_LOOK_NS


class Marks:
    def __init__(self, descriptor: int = -1) -> None:
        """With no descriptor, the word is this process's alone."""
        self.page = mmap.mmap(descriptor, PAGE_BYTES)
        self.word = memoryview(self.page).cast("I")

    def set(self, mark: int) -> None:
        self.word[0] = mark

    def between(self, since_ns: int, is_over: Callable[[], bool]) -> tuple[int, int] | None:
        """The least and the most time from STARTED to ENDED. None if either does not come."""
        start = self.watch(STARTED, since_ns, is_over)
        end = start and self.watch(ENDED, start.earliest_ns, is_over)
        return (max(end.earliest_ns - start.latest_ns, 0), end.latest_ns - start.earliest_ns) if start and end else None

    def watch(
        self, mark: int, since_ns: int, is_over: Callable[[], bool], shares_a_core: bool = False
    ) -> Moment | None:
        """Spins until the word has reached `mark`, which it had not at `since_ns`. None if `is_over` comes first."""
        word, is_last_round = self.word, False
        while True:
            for _ in range(READS_BETWEEN_QUESTIONS):
                now = perf_counter_ns()
                if word[0] >= mark:
                    return Moment(since_ns, perf_counter_ns())
                since_ns = now
                if shares_a_core:
                    os.sched_yield()
            if is_last_round:
                return None
            is_last_round = is_over()
