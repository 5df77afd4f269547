"""How the board that a run was judged under differs from another of the same name."""

from collections.abc import Iterator

from kernelproof.records.board import BoardRecord, CheckedCase
from kernelproof.records.run import Run
from kernelproof.rules.contest import Contest
from kernelproof.rules.validity import all_bound_faults, identity_of, predates_hidden_cases, work_faults

FIELDS = ("protocol", "baseline_us", "incompressible_share", "probe_bounds", "has_hidden_cases")


def _changed_fields(case: CheckedCase, other: CheckedCase) -> list[str]:
    return ["parameters" if field == "case" else field for field, value in case if getattr(other, field, 0) != value]


def has_other_source(board: BoardRecord, other: BoardRecord) -> bool:
    """Only a board that was not installed has its source in its record."""
    return bool(board.origin and other.origin and board.origin.contents() != other.origin.contents())


def differences(judged_under: BoardRecord, other: BoardRecord, run: Run) -> Iterator[str]:
    """In whatever decides a verdict or a score on the run's track. Each continues "the run's board ..."."""
    for field in FIELDS:
        if (value := getattr(judged_under, field)) != getattr(other, field):
            yield f"has the {field} {value}, not {getattr(other, field)}"
    if has_other_source(judged_under, other):
        yield "has other source"
    cases, others = (
        {(type(case), case.name): case for case in Contest.of(board, run).cases.listed}
        for board in (judged_under, other)
    )
    for key, case in (cases | others).items():
        if key not in cases:
            yield f'lacks the case "{case.name}"'
        elif key not in others:
            yield f'has a further case "{case.name}"'
        elif changed := _changed_fields(cases[key], others[key]):
            yield f'has other {" and ".join(changed)} in the case "{case.name}"'


def leniencies(other: BoardRecord, run: Run) -> Iterator[str]:
    """What the run was allowed that the other board forbids, in the cases that it has."""
    contest = Contest.of(other, run)
    yield from all_bound_faults(contest, run)
    if other.has_hidden_cases and run.summary.speedup and not (run.hidden or predates_hidden_cases(run)):
        yield "it had no hidden cases"
    for benchmark in run.benchmarks:
        for case in contest.cases.scored:
            if (case.name, case.case) == (benchmark.name, identity_of(benchmark)):
                faults = (*work_faults(case, benchmark), contest.floor_fault(benchmark))
                yield from (f'case "{case.name}" {fault}' for fault in faults if fault)
