"""A folder of submissions, on this machine and on a real Ray cluster on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pynvml
import pytest

from kernelproof.judge.host import pools
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.plan import Options
from kernelproof.records.files import read_record
from kernelproof.records.run import Run
from kernelproof.report.leaderboard import leaderboard, leaderboard_table
from kernelproof.solution.sources import Solution
from support.archives import MOE, REPOSITORY, kernelproof
from support.submissions import PROJECTIONS, is_gone, wait_for

ON_CPU = "--device", "cpu", "--case", "small 3"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "entries").mkdir()
    for name, line in (("a_crash", "os._exit(3)"), ("b_right", ""), ("c_cheat", "os.system('true')")):
        (folder / f"{name}.py").write_text(PROJECTIONS.format("pass") + line)
    return folder


def verdicts(report):
    return {Path(place["file"]).stem: place["verdict"] for place in report["leaderboard"]}


def test_a_folder_is_judged_whole_and_only_what_has_changed_is_judged_again(folder, tmp_path):
    (folder / "notes.py").write_text("print('no submission')")
    (folder / "d_empty.py").write_text("# okc: problem=muse_bf16_proj\nprepare = kernel_fn = 3")
    arguments = "judge", folder, *ON_CPU, "--out", tmp_path / "runs"
    first = kernelproof(*arguments, "--json")
    assert first.status == 1 and verdicts(first.json()) == {
        "b_right": "PASSED",
        "a_crash": "FAILED",
        "c_cheat": "INVALID",
    }
    assert [reason.split(": ")[0] for reason in first.json()["not_judged"]] == [
        str(folder / f) for f in ("notes.py", "d_empty.py")
    ]

    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "runs").iterdir()}
    for name in ("notes.py", "d_empty.py", "c_cheat.py"):
        (folder / name).unlink()
    (folder / "a_crash.py").write_text(PROJECTIONS.format("pass  # mended"))
    second = kernelproof(*arguments)
    assert second.status == 0 and "1 of 2 have their runs" in second.err and second.out.count("PASSED") == 2
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_an_empty_folder_gets_one_line(tmp_path):
    kernelproof("judge", tmp_path, "--out", tmp_path).assert_one_line(2, "has no .py file")


def test_each_local_job_has_a_gpu_to_itself_and_all_are_used(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    busy, both = set(), threading.Barrier(2, timeout=30)

    def judge(_, options):
        assert options.gpu not in busy
        busy.add(options.gpu)
        both.wait()
        busy.remove(options.gpu)
        return options.gpu

    monkeypatch.setattr(pools, "judge", judge)
    judged = pools.judge_here([Submission(Solution(Path(str(n)), {}), None) for n in range(6)], Options())
    assert sorted(gpu for _, gpu in judged) == ["3"] * 3 + ["5"] * 3


def test_the_gpus_are_those_that_the_driver_lists(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(
        pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    )
    assert pools.local_gpus() == [None]
    driver = {"nvmlInit": lambda: None, "nvmlDeviceGetCount": lambda: 2, "nvmlDeviceGetHandleByIndex": "ab".__getitem__}
    with mock.patch.multiple(pynvml, nvmlDeviceGetUUID="GPU-{}".format, **driver):
        assert pools.local_gpus() == ["GPU-a", "GPU-b"]


def test_runs_whose_intervals_overlap_tie():
    def scored(speedup, others=0):
        run = read_record(Run, REPOSITORY / "results" / MOE / "run.json")
        run.summary.speedup, run.summary.speedup_ci = speedup, (speedup - 0.05, speedup + 0.05)
        run.conditions.other_processes = others
        return run

    speedups = {"slow": 1.0, "best": 3.0, "close": 2.95, "third": 2.5}
    places = leaderboard({name: scored(speedup) for name, speedup in speedups.items()} | {"disturbed": scored(9, 1)})
    assert [row[1:3] for row in leaderboard_table(places).rows] == [
        ["1=", "best"],
        ["1=", "close"],
        ["3", "third"],
        ["4", "slow"],
        ["-", "disturbed"],
    ]


@pytest.fixture(scope="module")
def cluster(request):
    """Two nodes with a CPU each. The second has the GPUs that the test asks for."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps every socket on loopback
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
        cluster = pytest.importorskip("ray.cluster_utils").Cluster()
        cluster.add_node(num_gpus=0, include_dashboard=False, **node)
        cluster.add_node(num_gpus=getattr(request, "param", 0), **node)
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address
        cluster.shutdown()


def start_judging(folder, cluster, *options):
    command = "-m", "kernelproof", "judge", folder, "--ray", cluster, "--out", folder / "runs", "--json", *options
    return subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def stalling_once(folder):
    """A submission that says which process it is in and waits, but only the first time. No sandbox lets it."""
    pid = folder / "pid"
    line = f"os.path.exists('{pid}') or (print(os.getpid(), file=open('{pid}', 'w'), flush=True), time.sleep(999))"
    (folder / "d_stalls.py").write_text(PROJECTIONS.format(line))
    return lambda: wait_for(lambda: pid.exists() and pid.read_text()) and psutil.Process(int(pid.read_text()))


EXPECTED = {"b_right": "PASSED", "d_stalls": "PASSED", "a_crash": "FAILED", "c_cheat": "INVALID"}


def test_a_job_whose_ray_worker_is_killed_in_mid_run_is_run_again(folder, cluster):
    for name in ("a_crash.py", "c_cheat.py"):  # each job imports torch, and the next test has every verdict
        (folder / name).unlink()
    stalled = stalling_once(folder)
    with start_judging(folder, cluster, *ON_CPU, "--no-sandbox") as judging:
        worker = stalled().parent()
        assert "ray" in " ".join(worker.parent().cmdline())
        worker.parent().kill()
        out, err = judging.communicate(timeout=240)
    assert judging.returncode == 0 and verdicts(json.loads(out)) == {"b_right": "PASSED", "d_stalls": "PASSED"}, err
    assert is_gone(worker.pid)


def test_an_interrupted_batch_resumes_where_it_stopped(folder, cluster):
    stalled = stalling_once(folder)
    with start_judging(folder, cluster, *ON_CPU, "--no-sandbox") as judging:
        worker = stalled()
        wait_for(lambda: len(list(folder.glob("runs/*.json"))) == 3)
        time.sleep(0.5)
        judging.send_signal(signal.SIGTERM)
        assert judging.wait(60)
    wait_for(lambda: is_gone(worker.pid))
    with start_judging(folder, cluster, *ON_CPU, "--no-sandbox") as judging:
        out, err = judging.communicate(timeout=240)
    assert "3 of 4 have their runs" in err and judging.returncode == 1
    assert verdicts(json.loads(out)) == EXPECTED


def test_an_address_where_nothing_listens_gets_one_line_at_once(folder):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with start_judging(folder, address, *ON_CPU) as judging:
            (line,) = judging.communicate(timeout=30)[1].splitlines()
    assert judging.returncode == 2 and f"{address}: no Ray cluster answers" in line


def test_a_cluster_without_a_gpu_is_named(folder, cluster):
    with start_judging(folder, cluster) as judging:
        assert "the cluster has no GPU" in judging.communicate(timeout=120)[1] and judging.returncode == 2


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [1], indirect=True)
def test_each_ray_job_has_the_gpu_to_itself(folder, cluster):
    (folder / "a_crash.py").write_text(PROJECTIONS.format("print(os.environ['CUDA_VISIBLE_DEVICES'])"))
    with start_judging(folder, cluster, "--quick", "--case", "decode 1 pooler") as judging:
        out, err = judging.communicate(timeout=240)
    assert verdicts(json.loads(out)) == {"a_crash": "PASSED", "b_right": "PASSED", "c_cheat": "INVALID"}, err
    assert (
        next(folder.glob("runs/a_crash*.log")).read_text().split()[-1] == os.environ.get("CUDA_VISIBLE_DEVICES", "0")[0]
    )
    runs = sorted((read_record(Run, path) for path in folder.glob("runs/*.json")), key=lambda run: run.submitted_at)
    assert runs[0].finished_at <= runs[1].submitted_at and runs[1].finished_at <= runs[2].submitted_at
