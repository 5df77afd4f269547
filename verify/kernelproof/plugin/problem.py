"""For a plug-in's problem, which only the judge's worker imports."""

from kernelproof.archive.records import Baseline, Check
from kernelproof.problems.compare import compare, compare_exactly, compare_several
from kernelproof.problems.problem import Ask, Data, Draws, NotInstalled, Problem, Rival, Setting, Trial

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
    "compare_exactly",
    "compare_several",
]
