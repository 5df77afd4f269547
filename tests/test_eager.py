"""The eager protocol, and a whole timed run on the CPU track."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelproof.boards.board import Case, Work
from kernelproof.boards.compare import compare
from kernelproof.boards.problem import Draws, Trial
from kernelproof.boards.registry import find_board
from kernelproof.judge.host.process import KEEPS_FREED_MEMORY
from kernelproof.judge.protocols import eager
from kernelproof.records.files import read_record
from kernelproof.records.run import Run
from kernelproof.records.timings import Samples
from kernelproof.rules.protocols.eager import EAGER
from support.archives import broken_links, kernelproof, regenerate_checksums
from support.boards import install_scaffold


def test_a_folder_is_judged_published_verified_and_rerun_on_a_cpu(tmp_path, monkeypatch):
    install_scaffold(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "archive"):
        Path(name).mkdir()
    Path("mine/solution.toml").write_text('board = "fresh"\nteam = "laptop"\nentry = "main.py"\n')
    Path("mine/main.py").write_text(
        f"import os, time, rows\nassert os.environ['GLIBC_TUNABLES'] == {KEEPS_FREED_MEMORY!r}\n"
        "def kernel_fn(data):\n    time.sleep(0.01)\n    return rows.kernel_fn(data)"
    )
    shutil.copy(find_board("fresh").starter, "mine/rows.py")
    assert kernelproof("judge", "mine", "--device", "cpu", "--out", "run.json").status == 0
    run = read_record(Run, Path("run.json"))
    assert (run.mode, run.protocol.name, run.track.name, len(run.hidden)) == ("full", "eager", "cpu", 6)
    assert all(len(own.runs_ns) == 30 and min(own.runs_ns) > 1e7 > min(own.baseline_runs_ns) for own in run.benchmarks)
    assert kernelproof("score", "run.json", "--json").json()["speedup"] == run.summary.speedup

    kernelproof("publish", "run.json", "--archive", "archive", "--team", "x").assert_one_line(2, "names laptop")
    assert kernelproof("publish", "run.json", "--archive", "archive").status == 0
    audit = kernelproof("verify", "archive", "--strict", "--rerun", "--out", "again", "--json").json()
    assert (
        audit["boards"][0]["entry"] == audit["reruns"][0]["entry"] == "cpu/laptop"
        and audit["reruns"][0]["rerun_speedup"]
    )
    assert kernelproof("publish", "--rerun", next(Path("again").glob("*.json")), "--archive", "archive").status == 0
    assert not broken_links("archive") and kernelproof("report", "archive").err == ""

    shown = Path("archive/boards/fresh/entries/cpu/laptop/solution")
    (shown / "rows.py").write_text((shown / "rows.py").read_text().replace("amax", "amin"))
    regenerate_checksums(Path("archive"))
    assert broken_links("archive") == {("fresh", "equivalence")}
    shutil.copy("mine/rows.py", shown)
    regenerate_checksums(Path("archive"))
    assert kernelproof("judge", "mine/rows.py", "--device", "cpu", "--out", "run.json").status == 0
    assert kernelproof("publish", "run.json", "--archive", "archive").status == 0
    assert not shown.exists() and shown.with_name("submission.py").exists() and not broken_links("archive")


def test_a_cases_time_is_the_median_of_three_means_and_the_speedup_a_ratio_of_sums():
    rounds = [10] * 9 + [110] + [50] * 10 + [5] * 10
    scored = EAGER.score([Samples("a", 1, [100] * 30, rounds, 0), Samples("b", 1, [900] * 30, [480] * 30, 0)], 1)
    assert [case.median_ns for case in scored.cases] == [20, 480] and scored.speedup == 2
    assert scored.interval == pytest.approx((1000 / 530, 1000 / 485))


def timed(kernel_fn, monkeypatch):
    """Gives the result, and what was called and checked."""
    calls, checked = [], []

    def draw(case, seed):
        check = lambda _, output: checked.append(seed) or compare("it", output, data["x"], 0)  # noqa: E731
        return Trial(data := {"x": Draws(seed, "cpu").normal(2, 2)}, Work(1, 0), check)

    def noted(side, function):
        return lambda data: calls.append((side, float(data["x"][0, 0]))) or function(data)

    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    own = SimpleNamespace(call=lambda data, around: around(lambda: noted("own", kernel_fn)(data)))
    baseline, problem = noted("baseline", lambda data: data["x"]), SimpleNamespace(draw=draw)
    timer = eager.EagerTimer(torch.device("cpu"))
    return timer.time_submission(problem, Case("c", {}, repetitions=30), 7, own, baseline), calls, checked


def test_ten_calls_are_checked_ten_warm_up_and_thirty_are_timed_and_checked_in_turns(monkeypatch):
    result, calls, checked = timed(lambda data: data["x"].clone(), monkeypatch)
    assert [side for side, _ in calls[:100]] == ["baseline", "own", "own", "baseline"] * 25
    assert len({value for side, value in calls if side == "own"}) == 50 and len(checked) == 80
    assert len(result.runs_ns) == len(result.rival_runs_ns) == 30 and all(check.holds for check in result.checks)


def test_an_output_must_be_contiguous(monkeypatch):
    result, _, _ = timed(lambda data: data["x"].T.contiguous().T, monkeypatch)
    assert [check.name for check in result.checks if not check.holds] == ["an output is not contiguous"]


def test_the_answer_is_the_output_as_it_was_when_the_clock_stopped():
    stopwatch = eager.Stopwatch(torch.device("cpu"))
    stopwatch(lambda: torch.zeros(1)).add_(1)
    assert stopwatch.answer == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_timed_cpu_worker_faults_no_freed_memory_in_again():
    again = "import resource as r; f = lambda: (b'1' * (64 << 20), r.getrusage(0).ru_minflt)[1]; print(-f() + f())"

    def faults(tunables):
        return int(subprocess.check_output([sys.executable, "-c", again], env={"GLIBC_TUNABLES": tunables}))

    assert faults(KEEPS_FREED_MEMORY) < 10 < faults("")
