"""Timing that can be trusted: disturbances, reruns elsewhere, the ledger and calibration."""

import json

import pytest

from kernelproof.archive import ledger as ledgers
from kernelproof.judge.audits.calibration.host import Calibration, scores_of
from kernelproof.judge.host.conditions import Sample, conditions_of
from kernelproof.judge.messages import Twins
from kernelproof.records.base import Failure, Overhead
from kernelproof.records.files import read_record
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.rules.reruns import compare_with_record
from kernelproof.rules.search import attempt_of
from support.archives import MOE, REPOSITORY, broken_links, edited, judge_output, kernelproof, regenerate_checksums
from support.submissions import PROJECTIONS
from support.suites import BOARDS

QUIET = [Sample(processes=1, sm_mhz=1980, memory_mhz=3201, reasons=0)] * 50
RESULT = read_record(Result, REPOSITORY / "boards" / MOE / "RESULT.json")


def published():
    return read_record(Run, REPOSITORY / "results" / MOE / "run.json")


@pytest.mark.parametrize(
    ("samples", "drift", "words"),
    [
        ([Sample(2, 1980, 3201, 0)], 1, "other processes were on the GPU (1)"),
        ([Sample(1, 1200, 3201, 0x20)] * 5, 1, "throttled to 1200 MHz (heat)"),
        ([], 1.05, "the baseline's time changed by +5.0%"),
        ([], 0.95, None),
        ([Sample(1, 1965, 3201, 0x4), Sample(1, 345, 3201, 0x1)] * 5, 1.01, None),
    ],
)
def test_a_disturbed_run_cannot_be_published(tmp_path, samples, drift, words):
    with edited(path := judge_output(tmp_path)) as run:
        run["conditions"] = conditions_of(QUIET + samples, 1980).model_dump()
        for benchmark in run["benchmarks"]:
            benchmark |= {"baseline_alone_ns": 1000, "baseline_beside_ns": 1000 * drift}
    outcome = kernelproof("publish", path, "--archive", tmp_path)
    if words:
        outcome.assert_one_line(1, "disturbed", words)
        assert compare_with_record(RESULT, published(), read_record(Run, path)).outcome == "not comparable"
    else:
        assert outcome.status == 0


def test_a_run_with_a_failed_probe_cannot_be_published(tmp_path):
    with edited(path := judge_output(tmp_path)) as run:
        run["probes"][0]["checks"][0]["error"] = 9
    kernelproof("publish", path, "--archive", tmp_path).assert_one_line(1, "probe reused buffers")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: setattr(run.machine, "gpu", "NVIDIA H100 80GB HBM3"), "it ran on NVIDIA H100"),
        (lambda run: setattr(run.machine, "triton", "3.7.0"), "it used triton 3.7.0, not 3.6.0"),
        (lambda run: run.baseline.libraries.update({"sglang-kernel": "0.5.0"}), "sglang-kernel 0.5.0, not 0.4.5"),
        (lambda run: vars(run).update(baseline=None, notice="SGLang 1.0.1 is installed."), "SGLang 1.0.1 is installed"),
    ],
)
def test_a_rerun_elsewhere_is_not_comparable_and_says_why(change, words):
    rerun = published()
    rerun.summary.speedup /= 2
    assert compare_with_record(RESULT, published(), rerun).outcome == "not reproduced"
    change(rerun)
    reproduction = compare_with_record(RESULT, published(), rerun)
    assert reproduction.outcome == "not comparable" and words in reproduction.detail


@pytest.mark.parametrize(("kind", "outcome"), [("error", "not comparable"), ("wrong", "not reproduced")])
def test_another_library_excuses_an_error_but_not_a_wrong_output(kind, outcome):
    rerun = published().model_copy(update={"failure": Failure(kind=kind, stage="test 1", message="")})
    rerun.machine.triton, rerun.summary.speedup = "3.7.0", None
    assert compare_with_record(RESULT, published(), rerun).outcome == outcome


def note_attempts(*speedups):
    for seed, speedup in enumerate(speedups):
        ledgers.note(attempt_of(published(), RESULT.ast_digest).model_copy(update={"seed": seed, "speedup": speedup}))


def test_publishing_the_luckiest_run_shows(tmp_path):
    note_attempts(2.0, None, 2.2)
    ledgers.note(attempt_of(published(), "0" * 64))  # other code
    with edited(path := judge_output(tmp_path)) as run:
        run["earlier_attempts"] = []
    result = kernelproof("publish", path, "--archive", tmp_path, "--json").json()
    spread = {"least": 2.0, "median": 2.2, "most": run["summary"]["speedup"]}
    assert result["search"] == {"runs": 4, "scored": 3, "disturbed": 0, **spread}
    assert result["judge_digest"] == run["judge_digest"] is not None
    assert "4 full runs. 3 got a score, from 2.000x" in (tmp_path / "boards" / MOE / "README.md").read_text()
    assert not broken_links(tmp_path)


def test_runs_that_the_record_lists_count_without_the_ledger_and_cannot_be_left_out(tmp_path):
    with edited(path := judge_output(tmp_path)) as run:
        run["earlier_attempts"] = [attempt_of(published(), RESULT.ast_digest).model_dump() | {"seed": 0}]
    assert kernelproof("publish", path, "--archive", tmp_path, "--json").json()["search"]["runs"] == 2
    with edited(tmp_path / "boards" / MOE / "RESULT.json") as result:
        result["search"]["runs"] = 1
    regenerate_checksums(tmp_path)
    assert (MOE, "score") in broken_links(tmp_path)


def test_every_full_run_goes_into_the_ledger_whatever_its_verdict_and_its_comments(tmp_path, ledger):
    for comment in ("first", "second"):
        (tmp_path / "s.py").write_text(PROJECTIONS.format(f"BLOB = {'A' * 5000!r}  # {comment}"))
        assert kernelproof("judge", tmp_path / "s.py", "--out", tmp_path / "run.json").status == 1
    kernelproof("judge", tmp_path / "s.py", "--quick", "--out", tmp_path)
    assert [json.loads(line)["verdict"] for line in ledger.read_text().splitlines()] == ["INVALID"] * 2
    assert len(json.loads((tmp_path / "run.json").read_text())["earlier_attempts"]) == 1


def test_a_ledger_that_an_editor_has_saved_still_takes_new_runs(ledger):
    note_attempts(2.0)
    ledger.write_bytes(b"\xef\xbb\xbf" + ledger.read_bytes().rstrip())
    note_attempts(2.0, 2.1)
    assert [attempt.speedup for attempt in ledgers.attempts_at(MOE, RESULT.ast_digest)] == [2.0, 2.1]


def test_a_ledger_that_cannot_be_written_costs_no_run(tmp_path, ledger):
    ledger.parent.touch()
    (tmp_path / "s.py").write_text(PROJECTIONS.format(f"BLOB = {'A' * 5000!r}"))
    assert "is in no ledger" in kernelproof("judge", tmp_path / "s.py", "--out", tmp_path / "run.json").err
    assert json.loads((tmp_path / "run.json").read_text())["earlier_attempts"] is None


def test_a_ledger_that_is_damaged_during_a_run_does_not_cost_it(tmp_path, ledger, monkeypatch):
    note_attempts(2.0)
    monkeypatch.setattr(ledgers, "require_readable", lambda: ledger.write_text("damaged"))
    (tmp_path / "s.py").write_text(PROJECTIONS.format(f"BLOB = {'A' * 5000!r}"))
    outcome = kernelproof("judge", tmp_path / "s.py", "--out", tmp_path / "run.json")
    assert outcome.status == 1 and "is in no ledger" in outcome.err and (tmp_path / "run.json").exists()


def test_a_damaged_ledger_is_named_before_anything_runs(tmp_path, ledger):
    note_attempts(2.0)
    ledger.write_text(ledger.read_text() + '{"problem": "muse')
    (tmp_path / "s.py").write_text(PROJECTIONS.format("pass"))
    kernelproof("judge", tmp_path / "s.py", "--out", tmp_path).assert_one_line(2, ledger, "line 2")


@pytest.mark.parametrize(
    ("twin", "slowed", "faults"),
    [(1005, 1030, []), (1020, 1030, ["A/A is more than 1% from 1"]), (1000, 1010, ["the slowdown was not detected"])],
)
def test_calibration_needs_a_tie_and_a_loss(twin, slowed, faults):
    times = {"baseline_ns": [1100] * 10, "twin_ns": [twin + 100] * 10, "slowed_ns": [slowed + 100] * 10}
    twins = [Twins(name=case.name, overhead=Overhead(overhead_ns=100), **times) for case in BOARDS[MOE].scored]
    found = Calibration(MOE, None, None, None, *scores_of(BOARDS[MOE], twins))
    assert found.faults == faults and found.slowed.speedup == pytest.approx(1000 / slowed)


@pytest.mark.parametrize("command", ["calibrate", "redteam", "integrate"])
def test_without_a_gpu_these_commands_say_so_in_one_line(command, archive, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(archive)
    kernelproof(command, MOE).assert_one_line(2, "no CUDA GPU")
