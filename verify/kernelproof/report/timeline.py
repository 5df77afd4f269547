"""One replay's kernels in time, as a table and as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.judge.messages import KernelSpan, Traced
from kernelproof.report.render import render
from kernelproof.report.tables import Table, microseconds

LONGEST_NAME = 32


@dataclass(frozen=True)
class Step:
    """A kernel, measured against the moment when all that started before it had ended."""

    name: str
    start_ns: int
    end_ns: int
    gap_ns: int  # negative if it started before then
    added_ns: int  # to the replay's time


def steps_of(kernels: Sequence[KernelSpan]) -> list[Step]:
    steps, busy_until = [], 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        gap, added = kernel.start_ns - busy_until, max(kernel.end_ns - busy_until, 0)
        steps.append(Step(kernel.name, kernel.start_ns, kernel.end_ns, gap, added))
        busy_until += added
    return steps


def _short(name: str) -> str:
    name = name.removeprefix("void ")
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "..."


def timeline_table(trace: Traced) -> Table:
    rows = [
        [_short(step.name), *map(microseconds, (step.start_ns, step.end_ns, step.gap_ns, step.added_ns))]
        for step in steps_of(trace.kernels)
    ]
    return Table([trace.name, "Start (us)", "End (us)", "Gap (us)", "Adds (us)"], rows)


def timeline_picture(traces: Sequence[Traced], gpu: str) -> bytes:
    return render(
        "timeline.svg", cases=[(trace.name, steps_of(trace.kernels)) for trace in traces], gpu=gpu, short=_short
    )
