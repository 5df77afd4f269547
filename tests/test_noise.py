"""Noise is not cheating: it has a case measured again, disturbs a run, and disputes nothing."""

import json
import os
import subprocess
import sys
import time

import pytest

from kernelproof.judge.host.run_files import verdict_line
from kernelproof.judge.messages import Timed
from kernelproof.judge.worker import noise
from kernelproof.plugin.registry import find_board
from kernelproof.records.base import Confinement, Failure, Overhead, Processor
from kernelproof.records.files import read_record
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.tracks import CPU, H200
from kernelproof.rules.contest import Contest
from kernelproof.rules.disturbances import disturbances
from kernelproof.rules.protocols.eager import EAGER
from kernelproof.rules.protocols.graph import GRAPH
from kernelproof.rules.reruns import compare_with_record, contradicts
from support.archives import MOE, REPOSITORY, judge_output, kernelproof
from support.submissions import judge

CPU_ENTRY = "small_ops/entries/cpu/kernelproof"
ZEN = Processor(model="AuthenticAMD 26 2", instructions=["avx2", "avx512_bf16"], limits={}, cores=2, caches=["48K"])


def measurement(runs_ns=(10_000,) * 30, beside_ns=100_000, **more):
    fields = {"checks": [], "rival_checks": [], "bytes": 1, "flops": 1, "overhead": Overhead(overhead_ns=0)}
    controls = {"rival_alone_ns": 100_000, "rival_beside_ns": beside_ns}
    return Timed(name="c", seed=0, runs_ns=runs_ns, rival_runs_ns=[100_000] * 30, **fields, **controls, **more)


def quietly(*measurements, remeasuring=None):
    left, seeds = list(measurements), []
    remeasuring = remeasuring or noise.Remeasuring(GRAPH, H200, [])
    kept = remeasuring.quietly(lambda seed: seeds.append(seed) or left.pop(0), 7)
    assert len(set(seeds)) == len(seeds) == kept.measurements
    return kept


@pytest.mark.parametrize(
    "noisy",
    [measurement(beside_ns=170_000), measurement([10_000] * 14 + [30_000] * 16), measurement(is_charged=True)],
    ids=["a slow baseline", "scatter", "time off the clock"],
)
def test_a_noisy_case_is_measured_again_on_new_inputs_and_the_last_measurement_counts(noisy):
    kept = quietly(noisy, measurement([20_000] * 30))
    assert (kept.measurements, kept.noise, kept.runs_ns[0]) == (2, None, 20_000)


def test_a_case_that_stays_noisy_says_so_and_the_rest_are_measured_once():
    remeasuring = noise.Remeasuring(GRAPH, H200, [])
    kept = quietly(*(measurement(beside_ns=170_000) for _ in range(9)), remeasuring=remeasuring)
    assert kept.measurements == 3 and "the baseline took 170.0 us, where it had taken 100.0" in kept.noise
    assert quietly(measurement(beside_ns=170_000), remeasuring=remeasuring).measurements == 1


def test_a_host_whose_pace_changes_is_no_noise_where_the_sides_take_turns_on_it(monkeypatch):
    monkeypatch.setattr(noise.OtherPrograms, "busy_cores", lambda _: 0)
    assert quietly(measurement(beside_ns=170_000), remeasuring=noise.Remeasuring(EAGER, H200, [])).noise is None


def test_another_program_that_keeps_every_core_busy_disturbs_a_cpu_run():
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        remeasuring = noise.Remeasuring(EAGER, CPU, [os.getpid()])
        kept = remeasuring.quietly(lambda _: time.sleep(0.2) or measurement(), 7)
    finally:
        for process in spinning:
            process.kill()
            process.wait()
    assert "other programs kept" in kept.noise


def published(entry=MOE):
    return read_record(Run, REPOSITORY / "results" / entry / "run.json")


def outcome_of(entry, original, rerun):
    result = read_record(Result, REPOSITORY / "boards" / entry / "RESULT.json")
    return compare_with_record(result, original, rerun), contradicts(original, rerun)


def halved(run):
    run.summary.speedup, run.summary.speedup_ci = run.summary.speedup / 2, [x / 2 for x in run.summary.speedup_ci]
    return run


def test_a_rerun_that_stayed_noisy_is_not_comparable_and_disputes_nothing():
    rerun = halved(published())
    assert outcome_of(MOE, published(), rerun)[1]
    rerun.benchmarks[2].noise = "other programs kept 2.0 of 2 cores busy"
    reproduction, disputes = outcome_of(MOE, published(), rerun)
    assert (reproduction.outcome, disputes) == ("not comparable", False) and "other programs" in reproduction.detail
    assert verdict_line(rerun).startswith("PASSED, but disturbed")


def test_an_earlier_judges_refusal_for_a_slow_baseline_disputes_nothing():
    rerun = published()
    rerun.failure = Failure(kind="invalid", stage="decode 1", message="slow", rule="baseline alone")
    reproduction, disputes = outcome_of(MOE, published(), rerun)
    assert (reproduction.outcome, disputes) == ("not comparable", False)


def test_a_wrong_output_disputes_a_result_of_an_earlier_version_of_the_protocol():
    rerun = published("small_ops")
    rerun.protocol.version, rerun.failure = 9, Failure(kind="wrong", stage="test 1", message="NaN")
    assert contradicts(published("small_ops"), rerun)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"instructions": ["avx2"]}, "differs in its instructions"),
        ({"model": "AuthenticAMD 25 1"}, "differs in its model"),
        ({"limits": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}, "differs in its limits"),
        ({"cores": 1}, "differs in its cores"),
        (None, "only one of the two runs says"),
    ],
)
def test_a_slow_rerun_on_another_processor_of_the_same_name_disputes_nothing(change, words):
    original, rerun = published(CPU_ENTRY), halved(published(CPU_ENTRY))
    original.machine.processor, rerun.machine.processor = ZEN, None if change is None else ZEN.model_copy(update=change)
    reproduction, disputes = outcome_of(CPU_ENTRY, original, rerun)
    assert (reproduction.outcome, disputes) == (("not comparable", False) if words else ("not reproduced", True))
    assert (words or "-50.0%") in reproduction.detail


@pytest.mark.parametrize(("entry", "is_excused"), [("int4_linear_silu", True), (MOE, False)])
def test_a_host_of_another_pace_excuses_a_slow_rerun_only_where_the_hosts_time_counts(entry, is_excused):
    rerun = halved(published(entry))
    rerun.summary.measured_baseline_us /= 1.7
    reproduction, disputes = outcome_of(entry, published(entry), rerun)
    assert (reproduction.outcome == "not comparable", disputes) == (is_excused, not is_excused)


def scattered(folder):
    """A consistent run, of which half the samples took ten times as long."""
    run = Run.model_validate_json((path := judge_output(folder)).read_text())
    contest = Contest.of(find_board(MOE), run)
    for benchmark in run.benchmarks:
        benchmark.runs_ns[:50] = [10 * ns for ns in benchmark.runs_ns[:50]]
        vars(benchmark).update(vars(contest.protocol.score_case(benchmark.samples())))
    run.summary = contest.summarise(run.benchmarks, run.bootstrap_seed)
    path.write_text(run.model_dump_json())
    return path, run


def test_a_run_with_a_wide_interval_is_inconclusive_and_cannot_be_published(tmp_path):
    path, run = scattered(tmp_path)
    kernelproof("publish", path, "--archive", tmp_path).assert_one_line(1, "cannot be published", "inconclusive")
    assert "inconclusive" in verdict_line(run) and json.loads(path.read_text())["summary"]["passed"]
    run.confinement = Confinement(sandbox="none")
    assert "inconclusive" in next(disturbances(run))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_on_two_cores_torchs_second_thread_has_its_own_and_a_submissions_threads_have_both(tmp_path):
    allowed = os.sched_getaffinity(0)
    cores = sorted(allowed)[:2]
    source = find_board("small_ops").starter.read_text() + (
        "\nimport os\nplain = kernel_fn\n"
        "def kernel_fn(data):\n"
        "    threads = sorted(map(int, os.listdir('/proc/self/task')))\n"
        "    print([sorted(os.sched_getaffinity(thread)) for thread in threads[:2]])\n"
        "    return plain(data)\n"
    )
    os.sched_setaffinity(0, cores)
    try:
        outcome, _ = judge(tmp_path, source, "--device", "cpu", "--case", "rmsnorm")
    finally:
        os.sched_setaffinity(0, allowed)
    assert outcome.status == 0
    assert str([cores, cores[1:]]) in (tmp_path / "run.log").read_text().splitlines()
