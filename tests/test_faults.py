"""Whatever a submission does, its run ends in time with a named cause, keeps its cases and leaves no process."""

import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from kernelproof.judge.host import judgement, process
from support.archives import kernelproof
from support.submissions import PROJECTIONS, is_gone, judge, wait_for

GPU_FAULT = """
import triton, triton.language as tl

@triton.jit
def spin(flag):
    while tl.load(flag, volatile=True) == 0:
        pass

@triton.jit
def stray(flag):
    tl.store(flag + (1 << 42), 1)
"""


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("out = out[:, 1:]", "wrong", "output has shape [16, 511], expected [16, 512]"),
        ("out = out.float()", "wrong", "output has dtype torch.float32"),
        ("out = None", "wrong", "output is a NoneType"),
        ("out[0, 0] = torch.nan", "wrong", "NaN"),
        ("out = (out * 1.03).to(out.dtype)", "wrong", "output error is"),
        ("1 / 0", "error", "ZeroDivisionError: division by zero (line 11)"),
        ("os._exit(0)", "crash", "exited with status 0"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crash", "signal 11"),
        ("torch.empty(1 << 58)", "out of memory", "allocate"),
        ("while True: print('x' * 100_000)", "flood", "printed more than 256 MiB"),
    ],
)
def test_a_fault_is_named_and_the_finished_cases_are_kept(tmp_path, fault, kind, words):
    outcome, run = judge(tmp_path, PROJECTIONS.format(fault))
    assert outcome.status == 1 and f"FAILED: {kind} in small 3: " in outcome.out and words in outcome.out
    assert [test["name"] for test in run["tests"]][:2] == ["small 1", "small 2"]
    assert all(log.stat().st_size <= process.KEPT_OUTPUT_BYTES for log in tmp_path.glob("*.log"))


def test_an_error_in_an_interpreted_kernel_names_the_kernels_line_and_not_the_launchs(tmp_path):
    source = PROJECTIONS.format("stray[(1,)](out)") + GPU_FAULT.replace("flag + (1 << 42)", "flagg")
    line = source[: source.index("flagg")].count("\n") + 1
    assert f"name 'flagg' is not defined (line {line})" in judge(tmp_path, source)[0].out


def test_an_endless_loop_ends_at_the_time_limit_and_leaves_no_process(tmp_path, monkeypatch):
    """The judge's clock jumps past the limit once the loop has begun."""
    monkeypatch.setenv("KERNELPROOF_COMPILE_CACHE", str(tmp_path / "cache"))
    begun = tmp_path / "cache" / "begun"
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * begun.exists(), sleep=time.sleep)
    monkeypatch.setattr(process, "time", clock)
    loop = f"print(os.getpid()); open('{begun}', 'w'); time.sleep(999)"
    _, run = judge(tmp_path, PROJECTIONS.format(loop), "--time-limit", 60)
    assert run["failure"]["message"] == "the run took more than 60 s"
    assert (run["failure"]["kind"], run["failure"]["stage"], len(run["tests"])) == ("timeout", "small 3", 2)
    assert is_gone(int((tmp_path / "run.log").read_text()))


@pytest.mark.parametrize("options", [(), ("--no-sandbox",)])
def test_a_process_that_leaves_the_workers_group_is_ended_too(tmp_path, options):
    spawn = "import multiprocessing.util as u; print(u.spawnv_passfds(b'/usr/bin/env', [b'env', b'setsid', b'sleep', b'99'], [])); time.sleep(1); os._exit(0)"  # noqa: E501
    judge(tmp_path, PROJECTIONS.format(spawn), *options)
    wait_for(lambda: is_gone(int((tmp_path / "run.log").read_text())), seconds=10)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("target", ["in/submission.py", "in"], ids=["a file", "a folder"])
def test_stopping_the_judge_stops_its_worker_and_ctrl_c_keeps_the_finished_cases(tmp_path, monkeypatch, stop, target):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/submission.py").write_text(
        PROJECTIONS.format(f"open('{tmp_path}/cache/begun', 'w'); time.sleep(999)")
    )
    monkeypatch.setenv("KERNELPROOF_COMPILE_CACHE", str(tmp_path / "cache"))  # the one place of ours that it may write
    arguments = [sys.executable, "-m", "kernelproof", "judge", target, "--device", "cpu"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as command:
        wait_for((tmp_path / "cache" / "begun").exists)
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(stop)
        assert command.wait(30) == (130 if stop == signal.SIGINT else -stop)
    assert len(started) > 1 and wait_for(lambda: all(is_gone(own.pid) for own in started), seconds=10)
    if stop == signal.SIGINT:
        (run,) = (json.loads(path.read_text()) for path in (tmp_path / "runs").glob("*.json"))
        assert (run["failure"]["kind"], len(run["tests"])) == ("interrupted", 2)


def test_code_that_changes_during_a_run_makes_it_invalid(tmp_path, monkeypatch):
    digests = iter("ab")
    monkeypatch.setattr(judgement, "judge_digest", lambda _: next(digests) * 64)
    outcome, run = judge(tmp_path, PROJECTIONS.format("pass"), "--case", "small 1")
    assert outcome.status == 1 and "INVALID: code digest" in outcome.out and not run["summary"]["passed"]


@pytest.mark.gpu
def test_faults_on_the_gpu_are_named_and_spare_the_next_submission(tmp_path):
    flag = "torch.zeros(1, device='cuda')"
    faults = [f"spin[(1,)]({flag})", f"stray[(1,)]({flag})", "torch.empty(1 << 40, device='cuda')", "pass"]
    for number, fault in enumerate(faults):
        (tmp_path / f"{number}.py").write_text(PROJECTIONS.format(fault) + GPU_FAULT * (number < 2))
    cases, started = ("--case", "test 1", "--case", "test 2"), time.monotonic()
    runs = kernelproof("judge", tmp_path, *cases, "--time-limit", 20, "--out", tmp_path / "runs", "--json").json()[
        "runs"
    ]
    assert [run["failure"] and run["failure"]["kind"] for run in runs] == ["timeout", "error", "out of memory", None]
    assert "illegal memory access" in runs[1]["failure"]["message"] and time.monotonic() - started < 120
    assert all(json.loads(path.read_text())["tests"] for path in (tmp_path / "runs").glob("*.json"))
