"""What a run must satisfy. The judge, `publish` and the audit all apply these same rules."""

import math
import statistics
from collections.abc import Iterator, Sequence

from kernelproof.boards.board import HIDDEN_CASES, Board, Case, Work
from kernelproof.records.base import Conditions
from kernelproof.records.integration import Integration
from kernelproof.records.run import Benchmark, Run, Summary, Test
from kernelproof.records.serving import Serving
from kernelproof.rules.scoring import score, score_case

PUBLISHED_GPU = "NVIDIA H200"
BASELINE_TOLERANCE = 0.10
RERUN_TOLERANCE = 0.05  # two H200 machines differ by about 4%
MOST_THROTTLED_SHARE = 0.02
MOST_BASELINE_DRIFT = 0.03  # upwards only: a slow moment before the import touches none of the samples


def summarise(board: Board, benchmarks: Sequence[Benchmark], bootstrap_seed: int) -> Summary:
    """The summary of a passed run that has every scored case and a baseline."""
    scored = score([benchmark.samples() for benchmark in benchmarks], bootstrap_seed)
    return Summary(
        passed=True,
        speedup=scored.speedup,
        speedup_ci=scored.interval,
        score_us=(board.baseline_us or scored.baseline_total_us) / scored.speedup,
        measured_baseline_us=scored.baseline_total_us,
    )


def share_of_floor(benchmarks: Sequence[Benchmark]) -> float:
    """The score as a share of what kernels running exactly at their floors would score."""

    def share(cases: list[Benchmark]) -> float:
        floor = sum(b.case.weight * b.speed_of_light_ns for b in cases)
        return floor / sum(b.case.weight * b.median_ns for b in cases)

    loads = dict.fromkeys(b.case.load for b in benchmarks)
    return statistics.geometric_mean(share([b for b in benchmarks if b.case.load == load]) for load in loads)


def floor_fault(board: Board, benchmark: Benchmark) -> str | None:
    least_ns = Work(benchmark.bytes * board.incompressible_share, benchmark.flops).floor_ns
    if benchmark.median_ns >= least_ns:
        return None
    return f"{benchmark.median_ns / 1000:.2f} us is faster than the hardware allows ({least_ns / 1000:.2f} us)"


def _close(a: float | None, b: float | None) -> bool:
    """Equal but for the last bits, in which maths libraries differ."""
    return a is not None and b is not None and math.isclose(a, b, rel_tol=1e-9)


def _benchmark_faults(board: Board, case: Case, benchmark: Benchmark) -> Iterator[str]:
    recorded = benchmark.case.model_dump(exclude={"seed"})
    if recorded != case.identity:
        yield f"was run with {recorded}, not {case.identity}"
    if {len(benchmark.runs_ns), len(benchmark.baseline_runs_ns)} != {case.repetitions}:
        yield f"needs {case.repetitions} samples of each side"
    least, work = board.least_work(case), Work(benchmark.bytes, benchmark.flops)
    most = board.most_work(case) if board.most_work else work
    is_possible = least.bytes <= work.bytes <= most.bytes and least.flops <= work.flops <= most.flops
    if not is_possible or not _close(work.floor_ns, benchmark.speed_of_light_ns):
        yield "has a floor that does not follow from the work that it needs"
    if fault := floor_fault(board, benchmark):
        yield fault


def _bound_faults(board: Board, record: Test | Benchmark, is_probe: bool) -> Iterator[str]:
    """A record states its own bounds, so they are held against the board's."""
    if not board.bounds:
        return
    try:
        usual = board.bounds(record.case if isinstance(record, Test) else record.case.model_dump())
    except (KeyError, TypeError):
        yield "does not have the board's parameters"
        return
    loosest = usual | board.probe_bounds if is_probe else usual
    for check in (*record.checks, *record.baseline_checks):
        if check.holds and check.bound > loosest.get(check.name, -math.inf) * (1 + 1e-9):
            yield f'has a bound of {check.bound:.3g} for "{check.name}", which the board does not allow'
    if not is_probe and all(check.holds for check in record.checks):
        names = {check.name for check in record.checks}
        yield from (f'has no check of "{name}"' for name in usual if name not in names)


def _unlisted_case_faults(board: Board, run: Run) -> Iterator[str]:
    """Every judge that recorded its digest also ran hidden cases and probes."""
    if run.judge_digest and len(run.hidden) < HIDDEN_CASES:
        yield f"the run has {len(run.hidden)} hidden cases where the judge draws {HIDDEN_CASES}"
    names = {record.name for record in run.probes}
    if run.judge_digest and not (names and names >= {case.name for case in board.probes}):
        yield "the run lacks some of the probes"
    for record in (*run.hidden, *run.probes):
        if not record.checks:
            yield f'case "{record.name}": output was not checked'
        yield from (f'case "{record.name}": {check}' for check in record.checks if not check.holds)


def disturbances(conditions: Conditions | None, benchmarks: Sequence[Benchmark] = ()) -> Iterator[str]:
    """Why these times are not the undisturbed machine's."""
    if conditions and conditions.other_processes:
        yield f"other processes were on the GPU ({conditions.other_processes})"
    if conditions and conditions.throttled_samples > MOST_THROTTLED_SHARE * conditions.samples:
        yield f"the GPU was throttled to {conditions.least_sm_mhz} MHz ({', '.join(conditions.throttles)})"
    ratios = [
        b.baseline_beside_ns / b.baseline_alone_ns for b in benchmarks if b.baseline_alone_ns and b.baseline_beside_ns
    ]
    if ratios and (drift := statistics.geometric_mean(ratios) - 1) > MOST_BASELINE_DRIFT:
        yield f"the baseline's time changed by {drift:+.1%} once the submission was there"


def case_faults(board: Board, run: Run) -> Iterator[str]:
    """Why this is not a complete, passed run of the board."""
    if not run.summary.passed or run.failure:
        yield f"the run did not pass: {run.failure or 'its summary says so'}"
    if run.mode != "full":
        yield f"this is a {run.mode} run, not a full one"
    if run.baseline is None:
        yield f"the run has no {'SGLang ' * bool(board.baseline_us)}baseline"
    for required, found in ((board.tests, run.tests), (board.scored, run.benchmarks)):
        names = [record.name for record in found]
        yield from (f'case "{case.name}" is missing' for case in required if case.name not in names)
        if len(names) > len(required):
            yield f"the run has {len(names)} cases where the board has {len(required)}"
        for record in found:
            for side, checks in (("", record.checks), ("the baseline's ", record.baseline_checks)):
                if not checks:
                    yield f'case "{record.name}": {side}output was not checked'
                yield from (f'case "{record.name}": {side}{check}' for check in checks if not check.holds)
    yield from _unlisted_case_faults(board, run)
    for records in (run.tests, run.hidden, run.probes, run.benchmarks):
        for record in records:
            yield from (f'case "{record.name}" {f}' for f in _bound_faults(board, record, records is run.probes))
    yield from (f"the run was disturbed: {cause}" for cause in disturbances(run.conditions, run.benchmarks))
    tests = {test.name: test for test in run.tests}
    for case in board.tests:
        if case.name in tests and {k: v for k, v in tests[case.name].case.items() if k != "seed"} != case.identity:
            yield f'case "{case.name}" was not run with {case.identity}'
    benchmarks = {benchmark.name: benchmark for benchmark in run.benchmarks}
    for case in board.scored:
        if case.name in benchmarks:
            yield from (f'case "{case.name}" {f}' for f in _benchmark_faults(board, case, benchmarks[case.name]))


def score_faults(board: Board, run: Run) -> Iterator[str]:
    """Where the run's figures do not follow from its samples."""
    if not run.benchmarks or not all(benchmark.baseline_runs_ns for benchmark in run.benchmarks):
        yield "there are no paired samples to score"
        return
    for benchmark in run.benchmarks:
        for field, value in vars(score_case(benchmark.samples())).items():
            if not _close(value, recorded := getattr(benchmark, field)):
                yield f'case "{benchmark.name}": {field} is {recorded}, but the samples give {value}'
    expected = summarise(board, run.benchmarks, run.bootstrap_seed)
    for field in ("speedup", "score_us", "measured_baseline_us"):
        if not _close(value := getattr(expected, field), recorded := getattr(run.summary, field)):
            yield f"{field} is {recorded}, but the samples give {value}"
    if not all(map(_close, expected.speedup_ci or (), run.summary.speedup_ci or (None, None))):
        yield f"speedup_ci is {run.summary.speedup_ci}, but the samples give {expected.speedup_ci}"


def gpu_fault(run: Run | Integration | Serving) -> str | None:
    gpu = run.machine.gpu if run.machine else None
    return None if gpu == PUBLISHED_GPU else f"it ran on {gpu or 'no GPU'}, and results are for the {PUBLISHED_GPU}"


def baseline_fault(board: Board, measured_us: float) -> str | None:
    if not board.baseline_us or abs(measured_us / board.baseline_us - 1) <= BASELINE_TOLERANCE:
        return None
    return (
        f"the baseline took {measured_us:.1f} us, over {BASELINE_TOLERANCE:.0%} from the official {board.baseline_us}"
    )


def rerun_faults(board: Board, run: Run) -> Iterator[str]:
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
