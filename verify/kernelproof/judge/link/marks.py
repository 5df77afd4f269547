"""One word of shared memory, through which the worker sees an eager call start and end by its own clock."""

import mmap
import os
from collections.abc import Callable
from time import perf_counter_ns

CLEAR, AWAKE, STARTED, ENDED, HANDED_OVER = range(5)  # in the order in which the word takes them
PAGE_BYTES = mmap.PAGESIZE
READS_BETWEEN_QUESTIONS = 50_000  # about two milliseconds


class Marks:
    def __init__(self, descriptor: int) -> None:
        self.page = mmap.mmap(descriptor, PAGE_BYTES)
        self.word = memoryview(self.page).cast("I")

    def set(self, mark: int) -> None:
        self.word[0] = mark

    def watch(self, mark: int, is_over: Callable[[], bool], shares_a_core: bool) -> int | None:
        """Spins until the word has reached `mark`, and gives the time. None if `is_over` comes first."""
        word, is_last_round = self.word, False
        while True:
            for _ in range(READS_BETWEEN_QUESTIONS):
                if word[0] >= mark:
                    return perf_counter_ns()
                if shares_a_core:
                    os.sched_yield()
            if is_last_round:
                return None
            is_last_round = is_over()
