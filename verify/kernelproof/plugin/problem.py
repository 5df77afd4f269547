"""For a plug-in's problem, which only the judge's worker imports."""

from kernelproof.boards.compare import compare, compare_elementwise, compare_exactly, compare_several
from kernelproof.boards.problem import Ask, Data, Draws, NotInstalled, Problem, Rival, Setting, Trial
from kernelproof.records.base import Baseline, Check

__all__ = [
    "Ask",
    "Baseline",
    "Check",
    "Data",
    "Draws",
    "NotInstalled",
    "Problem",
    "Rival",
    "Setting",
    "Trial",
    "compare",
    "compare_elementwise",
    "compare_exactly",
    "compare_several",
]
