"""The eager protocol, and a whole timed run on the CPU track."""

import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from kernelproof.judge.host.process import KEEPS_FREED_MEMORY
from kernelproof.plugin.registry import find_board
from kernelproof.records.files import read_record
from kernelproof.records.run import Run
from kernelproof.records.timings import Samples
from kernelproof.rules.protocols.eager import EAGER, EAGER_1
from support.archives import broken_links, kernelproof, regenerate_checksums, steadied
from support.boards import install_board, install_scaffold
from support.submissions import judge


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

    steadied(Path("run.json"))
    kernelproof("publish", "run.json", "--archive", "archive", "--team", "x").assert_one_line(2, "names laptop")
    assert kernelproof("publish", "run.json", "--archive", "archive").status == 0
    audit = kernelproof("verify", "archive", "--strict", "--rerun", "--out", "again", "--json").json()
    assert (
        audit["boards"][0]["entry"] == audit["reruns"][0]["entry"] == "cpu/laptop"
        and audit["reruns"][0]["rerun_speedup"]
    )
    assert (
        kernelproof("publish", "--rerun", steadied(next(Path("again").glob("*.json"))), "--archive", "archive").status
        == 0
    )
    assert not broken_links("archive") and kernelproof("report", "archive").err == ""

    shown = Path("archive/boards/fresh/entries/cpu/laptop/solution")
    (shown / "rows.py").write_text((shown / "rows.py").read_text().replace("amax", "amin"))
    regenerate_checksums(Path("archive"))
    assert broken_links("archive") == {("fresh", "equivalence")}
    shutil.copy("mine/rows.py", shown)
    regenerate_checksums(Path("archive"))
    assert kernelproof("judge", "mine/rows.py", "--device", "cpu", "--out", "run.json").status == 0
    assert kernelproof("publish", steadied(Path("run.json")), "--archive", "archive").status == 0
    assert not shown.exists() and shown.with_name("submission.py").exists() and not broken_links("archive")


def test_a_cases_time_is_the_median_of_its_calls_and_the_speedup_a_ratio_of_sums():
    stalled = [20] * 9 + [9000] + [20] * 9 + [9000] + [20] * 10
    scored = EAGER.score([Samples("a", 1, [100] * 30, stalled, 0), Samples("b", 1, [900] * 30, [480] * 30, 0)], 1)
    assert [case.median_ns for case in scored.cases] == [20, 480] and scored.speedup == 2
    assert scored.interval == pytest.approx((1.9, 2.1))


def test_version_1_still_scores_by_the_median_of_three_means():
    rounds = [10] * 9 + [110] + [50] * 10 + [5] * 10
    scored = EAGER_1.score([Samples("a", 1, [100] * 30, rounds, 0), Samples("b", 1, [900] * 30, [480] * 30, 0)], 1)
    assert [case.median_ns for case in scored.cases] == [20, 480] and scored.speedup == 2
    assert scored.interval == pytest.approx((1000 / 530, 1000 / 485))


def judged(folder, monkeypatch, ending, *options):
    """The scaffold's starter, which takes 3 ms longer, followed by that text."""
    install_scaffold(folder, monkeypatch)
    slow = "import time\nquick = kernel_fn\ndef kernel_fn(data):\n    time.sleep(0.003)\n    return quick(data)\n"
    return judge(folder, find_board("fresh").starter.read_text() + slow + textwrap.dedent(ending), "--quick", *options)


@pytest.mark.parametrize(
    "patch",
    [
        "time.perf_counter_ns = time.monotonic_ns = lambda: 0",
        "for cls in object.__subclasses__():\n    if cls.__name__ == 'Marks':\n        cls.ns = property(lambda _: 1)",
        "from multiprocessing.connection import Connection as C\n"
        "C.send_bytes = lambda self, reply, send=C.send_bytes: send(self, reply.replace(b'00,', b','))",
    ],
    ids=["the clock", "a property", "its replies"],
)
def test_no_patch_in_the_submissions_process_shortens_a_sample(tmp_path, monkeypatch, patch):
    _, run = judged(tmp_path, monkeypatch, patch)
    samples = [ns for benchmark in run["benchmarks"] for ns in benchmark["runs_ns"]]
    assert min(samples) > 3e6 if run["summary"]["passed"] else run["failure"]["rule"] == "patches"


def test_work_that_is_left_until_the_clock_has_stopped_is_added_to_the_time(tmp_path, monkeypatch):
    late = """
        import ctypes
        copy, ctypes.memmove = ctypes.memmove, lambda *arguments: (time.sleep(0.01), copy(*arguments))
        kernel_fn = quick
    """
    _, run = judged(tmp_path, monkeypatch, late)
    assert run["summary"]["passed"] and all(own["median_ns"] > 1.5e7 < own["off_clock_ns"] for own in run["benchmarks"])


def test_a_submission_is_stopped_while_the_baseline_is_timed_so_that_no_thread_of_its_own_can_slow_it(
    tmp_path, monkeypatch
):
    watching = """
    import os, psutil

    def baseline(data):
        runners = psutil.Process(os.getppid()).children()
        others = [own for own in runners if own.pid != os.getpid() and "solution" in os.listdir(own.cwd())]
        assert all(own.status() == psutil.STATUS_STOPPED for own in others)
        print("beside", len(others))
        return data["x"] + 1

    def draw(draws, n):
        data = {"x": draws.normal(n)}
        return data, lambda _, out: compare("out", out, data["x"] + 1, 0), {}
    """
    install_board(tmp_path, monkeypatch, watching, 'protocol="eager", small_scored=(Case("timed", {"n": 8}),)')
    outcome, _ = judge(tmp_path, "# okc: problem=own\ndef kernel_fn(data): return data['x'] + 1", "--quick")
    assert outcome.status == 0 and (tmp_path / "run.log").read_text().count("beside 1") >= 30, outcome


def test_an_output_must_be_contiguous(tmp_path, monkeypatch):
    _, run = judged(tmp_path, monkeypatch, "kernel_fn = lambda d: (quick(d)[0].T.contiguous().T, quick(d)[1])")
    assert run["failure"]["message"] == "an output is not contiguous"


def test_time_in_tritons_interpreter_is_never_a_score(tmp_path, monkeypatch):
    ending = """
        import triton
        @triton.jit
        def nothing():
            pass
        def kernel_fn(data):
            nothing[(1,)]()
            return quick(data)
    """
    outcome, run = judged(tmp_path, monkeypatch, ending)
    assert (outcome.status, run["mode"], run["benchmarks"], run["summary"]["speedup"]) == (0, "cpu", [], None)
    assert len(run["tests"]) == 2 and "Triton's interpreter" in outcome.err


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_timed_cpu_worker_faults_no_freed_memory_in_again():
    again = "import resource as r; f = lambda: (b'1' * (64 << 20), r.getrusage(0).ru_minflt)[1]; print(-f() + f())"

    def faults(tunables):
        return int(subprocess.check_output([sys.executable, "-c", again], env={"GLIBC_TUNABLES": tunables}))

    assert faults(KEEPS_FREED_MEMORY) < 10 < faults("")
