"""What a run must satisfy. The judge, `publish` and the audit all apply these same rules."""

import math
from collections.abc import Iterator
from typing import Any

from kernelproof.records.base import Machine
from kernelproof.records.board import HIDDEN_CASES, BoardRecord, ScoredCase
from kernelproof.records.run import Benchmark, Run, Test
from kernelproof.records.tracks import Track
from kernelproof.rules.contest import Contest
from kernelproof.rules.disturbances import disturbances

BASELINE_TOLERANCE = 0.10
HIDDEN_CASES_SINCE = "2027"  # by then every judge drew them, whatever format a run says that it is in


def _close(a: float | None, b: float | None) -> bool:
    """Equal but for the last bits, in which maths libraries differ."""
    return a == b if a is None or b is None else math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12)


def identity_of(record: Test | Benchmark) -> dict[str, Any]:
    case = record.case if isinstance(record, Test) else record.case.model_dump()
    return {key: value for key, value in case.items() if key != "seed"}


def work_faults(case: ScoredCase, benchmark: Benchmark) -> Iterator[str]:
    for unit in ("bytes", "flops"):
        low, found, high = (getattr(work, unit) for work in (case.least_work, benchmark, case.most_work or benchmark))
        if not low <= found <= high:
            limit = f"`least_work` gives {low:g}" if found < low else f"`most_work` gives {high:g}"
            yield f"has a floor that does not follow from the work that it needs: {found:g} {unit}, where {limit}"


def _benchmark_faults(contest: Contest, case: ScoredCase, benchmark: Benchmark) -> Iterator[str]:
    counts = contest.protocol.sample_counts(case.repetitions)
    if (recorded := identity_of(benchmark)) != case.case:
        yield f"was run with {recorded}, not {case.case}"
    if len(benchmark.runs_ns) not in counts or len(benchmark.baseline_runs_ns) != len(benchmark.runs_ns):
        yield f"needs {counts[0]} samples of each side" + f", or a multiple up to {counts[-1]}" * (len(counts) > 1)
    if not contest.protocol.has_fixed_cost and benchmark.replay_overhead.overhead_ns:
        yield "has a fixed cost taken off, which its protocol does not allow"
    yield from work_faults(case, benchmark)
    if not _close(contest.track.floor_ns(benchmark.bytes, benchmark.flops), benchmark.speed_of_light_ns):
        yield "has a floor that does not follow from the work that it needs"
    if fault := contest.floor_fault(benchmark):
        yield fault


def bound_faults(contest: Contest, record: Test | Benchmark, is_probe: bool) -> Iterator[str]:
    """A record states its own bounds, so they are held against the board's."""
    if not contest.board.has_bounds:
        return
    cases, identity = contest.cases, identity_of(record)
    listed = next((case for case in cases.listed if (case.name, case.case) == (record.name, identity)), None)
    usual, required = (listed.bounds, list(listed.bounds)) if listed else (cases.hidden.bounds, cases.hidden.checks)
    loosest = usual | contest.board.probe_bounds if is_probe else usual
    for check in (*record.checks, *record.baseline_checks):
        if check.holds and check.bound > loosest.get(check.name, -math.inf) * (1 + 1e-9):
            yield f'has a bound of {check.bound:.3g} for "{check.name}", which the board does not allow'
    if not is_probe and all(check.holds for check in record.checks):
        names = {check.name for check in record.checks}
        yield from (f'has no check of "{name}"' for name in required if name not in names)


def all_bound_faults(contest: Contest, run: Run) -> Iterator[str]:
    for records in (run.tests, run.hidden, run.probes, run.benchmarks):
        for record in records:
            yield from (f'case "{record.name}" {f}' for f in bound_faults(contest, record, records is run.probes))


def predates_hidden_cases(run: Run) -> bool:
    """The first judge had no hidden cases or probes, and recorded no digest of itself."""
    return run.format_version == 1 and not run.judge_digest and run.finished_at < HIDDEN_CASES_SINCE


def _unlisted_case_faults(contest: Contest, run: Run) -> Iterator[str]:
    needs_them, cases = not predates_hidden_cases(run), contest.cases
    if needs_them and contest.board.has_hidden_cases and len(run.hidden) < HIDDEN_CASES:
        yield f"the run has {len(run.hidden)} hidden cases where the judge draws {HIDDEN_CASES}"
    names = {record.name for record in run.probes}
    varied = cases.varied if run.format_version >= 3 or run.confinement else []  # an earlier judge had none
    if needs_them and not (names and names >= {case.name for case in (*cases.probes, *varied)}):
        yield "the run lacks some of the probes"
    for record in (*run.hidden, *run.probes):
        if not record.checks:
            yield f'case "{record.name}": output was not checked'
        yield from (f'case "{record.name}": {check}' for check in record.checks if not check.holds)


def missing_code(run: Run) -> Iterator[str]:
    if run.outside_modules:
        yield (
            f"it imported `{run.outside_modules[0]}`, which is neither a part of the solution nor of an installed"
            " distribution; put it in a folder with a solution.toml, and judge that"
        )


def case_faults(board: BoardRecord, run: Run) -> Iterator[str]:
    """Why this is not a complete, passed and undisturbed run of the board, with all its code."""
    yield from record_faults(board, run)
    yield from missing_code(run)
    yield from (f"the run was disturbed: {cause}" for cause in disturbances(run))


def record_faults(board: BoardRecord, run: Run) -> Iterator[str]:
    """Where the run and the board disagree."""
    contest = Contest.of(board, run)
    cases = contest.cases
    if not run.summary.passed or run.failure:
        yield f"the run did not pass: {run.failure or 'its summary says so'}"
    if run.mode != "full":
        yield f"this is a {run.mode} run, not a full one"
    if run.protocol.name != board.protocol:
        yield f"it followed the {run.protocol.name} protocol, and the board names {board.protocol}"
    if run.format_version >= 3 and not board.has_bounds:
        yield "its board states no bounds"
    if not cases.scored:
        yield f"the board is not timed on {contest.track.title}"
    if run.baseline is None:
        yield f"the run has no {'SGLang ' * bool(board.baseline_us)}baseline"
    for required, found in ((cases.tests, run.tests), (cases.scored, run.benchmarks)):
        names = [record.name for record in found]
        yield from (f'case "{case.name}" is missing' for case in required if case.name not in names)
        if len(names) > len(required):
            yield f"the run has {len(names)} cases where the board has {len(required)}"
        for record in found:
            for side, checks in (("", record.checks), ("the baseline's ", record.baseline_checks)):
                if not checks:
                    yield f'case "{record.name}": {side}output was not checked'
                yield from (f'case "{record.name}": {side}{check}' for check in checks if not check.holds)
    yield from _unlisted_case_faults(contest, run)
    yield from all_bound_faults(contest, run)
    tests = {test.name: test for test in run.tests}
    for test in cases.tests:
        if test.name in tests and identity_of(tests[test.name]) != test.case:
            yield f'case "{test.name}" was not run with {test.case}'
    benchmarks = {benchmark.name: benchmark for benchmark in run.benchmarks}
    for case in cases.scored:
        if case.name in benchmarks:
            yield from (f'case "{case.name}" {f}' for f in _benchmark_faults(contest, case, benchmarks[case.name]))


def score_faults(board: BoardRecord, run: Run) -> Iterator[str]:
    """Where the run's figures do not follow from its samples."""
    if not run.benchmarks or not all(benchmark.baseline_runs_ns for benchmark in run.benchmarks):
        yield "there are no paired samples to score"
        return
    contest = Contest.of(board, run)
    for benchmark in run.benchmarks:
        for field, value in vars(contest.protocol.score_case(benchmark.samples())).items():
            if not _close(value, recorded := getattr(benchmark, field)):
                yield f'case "{benchmark.name}": {field} is {recorded}, but the samples give {value}'
    expected = contest.summarise(run.benchmarks, run.bootstrap_seed)
    for field in ("speedup", "score_us", "measured_baseline_us", "time_saved"):
        if not _close(value := getattr(expected, field), recorded := getattr(run.summary, field)):
            yield f"{field} is {recorded}, but the samples give {value}"
    if not all(map(_close, expected.speedup_ci or (), run.summary.speedup_ci or (None, None))):
        yield f"speedup_ci is {run.summary.speedup_ci}, but the samples give {expected.speedup_ci}"


def track_fault(machine: Machine | None, track: Track) -> str | None:
    if machine and machine.track == track:
        return None
    return f"it ran on {(machine.gpu or 'no GPU') if machine else 'no known machine'}, not on {track.title}"


def baseline_fault(contest: Contest, measured_us: float) -> str | None:
    if not (official := contest.official_us) or abs(measured_us / official - 1) <= BASELINE_TOLERANCE:
        return None
    return f"the baseline took {measured_us:.1f} us, over {BASELINE_TOLERANCE:.0%} from the official {official}"


def rerun_faults(board: BoardRecord, run: Run) -> Iterator[str]:
    """Why this cannot be stored as a rerun. One that the submission failed can: it is the strongest evidence."""
    if run.failure is None:
        yield from case_faults(board, run)
        yield from score_faults(board, run)
    elif run.failure.kind in ("baseline", "interrupted"):
        yield f"it says nothing of the submission: {run.failure}"
    elif run.mode != "full":
        yield f"this is a {run.mode} run, not a full one"
    elif run.summary.passed or run.summary.speedup:
        yield "it has both a failure and a score"
