from types import SimpleNamespace

import pytest
import torch

from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.host.verdict import Verdict
from kernelproof.judge.messages import Timed
from kernelproof.judge.plan import Options, plan
from kernelproof.judge.worker import machine
from kernelproof.records.base import Check, Overhead
from support.archives import MOE, kernelproof
from support.submissions import PROJECTIONS, judge
from support.suites import BOARDS

STARTER_MOE = BOARDS[MOE].starter.read_text()


def test_a_right_submission_passes_with_no_score_and_cannot_be_published(tmp_path):
    outcome, run = judge(tmp_path, PROJECTIONS.format("print('noise')"), "--json")
    assert outcome.status == 0 and outcome.json()["passed"]
    assert len(run["tests"]) == 6 and run["summary"]["speedup"] is None
    assert outcome.json()["runs"][0]["status"] == "local" and len(run["judge_digest"]) == 64
    assert (tmp_path / "run.log").read_text() in ("noise\n", "noise\nnoise\n")  # a hidden case may be the pooler's too
    kernelproof("publish", tmp_path / "run.json", "--archive", tmp_path).assert_one_line(1, "cpu run")


def test_a_challenge_starter_that_imports_nvfp4_runs_unchanged_on_fresh_seeds(tmp_path):
    (_, first), (_, second) = judge(tmp_path, STARTER_MOE), judge(tmp_path, STARTER_MOE, "--case", "small 1")
    assert first["summary"]["passed"] and second["summary"]["passed"]
    assert first["tests"][0]["case"]["seed"] != second["tests"][0]["case"]["seed"]
    _, repeated = judge(tmp_path, STARTER_MOE, "--case", "small 1", "--seed", first["seed"])
    assert repeated["tests"] == first["tests"][:1]
    _, repeated = judge(tmp_path, STARTER_MOE, "--case", "hidden", "--seed", first["seed"])
    assert repeated["hidden"] == first["hidden"] != []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int main() {}", "not valid Python: line 1"),
        ("def kernel_fn(data): pass", "the first line must be"),
        ("# okc: problem=gemm\n", 'unknown board "gemm"'),
        ("# okc: problem=muse_attention_decode\n", "defines no `kernel_fn`"),
        ("# okc: problem=muse_attention_decode\nkernel_fn = 3", "defines no `kernel_fn`"),
        ("# okc: problem=muse_bf16_proj\ndef kernel_fn(data, state): pass", "defines no `prepare`"),
        ("#" * 1_000_001, "1,000,001 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_is_no_submission_gets_one_line(tmp_path, source, words):
    judge(tmp_path, source)[0].assert_one_line(2, "submission.py", words)


def test_no_gpu_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "s.py").write_text(PROJECTIONS.format("pass"))
    kernelproof("judge", tmp_path / "s.py", "--out", tmp_path).assert_one_line(2, "no CUDA GPU", "--device cpu")


def test_a_gpu_that_is_not_hopper_is_named(monkeypatch):
    answers = {
        "is_available": True,
        "get_device_capability": (8, 0),
        "get_device_name": "NVIDIA A100",
        "current_device": 0,
    }
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(**{name: lambda a=a: a for name, a in answers.items()}))
    with pytest.raises(InputError, match=r"capability 9\.0, which the NVIDIA A100 is not"):
        machine.cuda_device(BOARDS["muse_attention_decode"].compute_capability)
    assert machine.cuda_device(BOARDS["muse_bf16_proj"].compute_capability).type == "cuda"


def test_case_names_match_whole_words():
    board = BOARDS["muse_attention_decode"]
    chosen = plan(board, Options(cases=("decode 1",)))
    assert (chosen.mode, [case.name for case in chosen.scored]) == ("partial", ["decode 1 sliding", "decode 1 full"])
    with pytest.raises(InputError, match='no case "decode 2"'):
        plan(board, Options(cases=("decode 2",)))


def verdict_on(ns, rival_ns):
    board = BOARDS[MOE]
    verdict, right = (
        Verdict(board, plan(board, Options())),
        [Check(name=name, error=0, bound=0) for name in board.bounds({})],
    )
    for case in board.scored:
        times = {"runs_ns": [ns] * 2, "rival_runs_ns": rival_ns, "overhead": Overhead(overhead_ns=4000)}
        verdict.add_timing(
            Timed(name=case.name, seed=0, checks=right, rival_checks=[], **vars(board.least_work(case)), **times)
        )
    return verdict


def test_a_time_below_the_floor_fails():
    with pytest.raises(Failed) as raised:
        verdict_on(8_000, [50_000] * 2)
    assert raised.value.failure.kind == "below floor"


def test_without_a_baseline_there_are_times_but_no_speedup():
    verdict = verdict_on(44_000, [])
    assert (verdict.benchmarks[0].median_ns, verdict.benchmarks[0].speedup) == (40_000, None)
    assert verdict.summary(0).passed and verdict.summary(0).speedup is None
