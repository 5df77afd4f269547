from types import SimpleNamespace

import pytest
import torch

from kernelproof.boards.board import Case, Work
from kernelproof.boards.problem import Trial
from kernelproof.boards.registry import BOARDS
from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.host.verdict import Verdict
from kernelproof.judge.messages import Timed
from kernelproof.judge.plan import Options, plan
from kernelproof.judge.protocols import graph as measure
from kernelproof.judge.worker import machine
from kernelproof.records.base import Check, Overhead
from support.archives import MOE, kernelproof
from support.submissions import PROJECTIONS, judge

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


class Replays:
    """Stands in for CUDA graphs and their timer, and notes the order of the replays."""

    def __init__(self):
        self.order = []

    def capture(self, call):
        return SimpleNamespace(call=call, output=None)

    def replay_ns(self, captured):
        captured.answer = captured.call()
        self.order.append(captured.answer)
        return 1000

    def overhead(self):
        return Overhead(overhead_ns=1)


def test_every_repetition_has_fresh_inputs_a_swapped_order_and_a_check(monkeypatch):
    replays, checked = Replays(), []
    monkeypatch.setattr(measure, "Captured", replays.capture)

    def draw(case, seed):
        def check(after, output):
            checked.append(output)
            return [Check(name="error", error=abs(output[1] - seed), bound=0.5)]

        return Trial({"seed": torch.tensor(seed)}, Work(1, 1), check)

    calls = [lambda data, side=side: (side, int(data["seed"])) for side in ("ours", "theirs")]
    timed = measure.time_case(SimpleNamespace(draw=draw), Case("c", {}, repetitions=4), 7, calls, replays)
    assert [side for side, _ in replays.order] == ["theirs", "ours", "ours", "theirs"] * 2
    assert len({seed for _, seed in replays.order}) == 4
    assert sorted(checked) == sorted(replays.order) and timed.checks[0].error == timed.rival_checks[0].error == 0


def verdict_on(ns, rival_ns):
    board = BOARDS[MOE]
    verdict, right = Verdict(board, plan(board, Options())), [Check(name="error", error=0, bound=1)]
    for case in board.scored:
        times = {"runs_ns": [ns] * 2, "rival_runs_ns": rival_ns, "overhead": Overhead(overhead_ns=4000)}
        verdict.add_timing(Timed(name=case.name, seed=0, checks=right, rival_checks=[], bytes=48e6, flops=1, **times))
    return verdict


def test_a_time_below_the_floor_fails():
    with pytest.raises(Failed) as raised:
        verdict_on(12_000, [50_000] * 2)
    assert raised.value.failure.kind == "below floor"


def test_without_a_baseline_there_are_times_but_no_speedup():
    verdict = verdict_on(24_000, [])
    assert (verdict.benchmarks[0].median_ns, verdict.benchmarks[0].speedup) == (20_000, None)
    assert verdict.summary(0).passed and verdict.summary(0).speedup is None


def test_a_graph_is_captured_again_for_a_new_scalar_but_never_on_the_tensors_that_are_timed(monkeypatch):
    captured_with, answers = [], []

    def capture(call):
        data = call()
        captured_with.append((data["scale"], int(data["x"][0])))
        return SimpleNamespace(call=lambda: data["scale"] * int(data["x"][0]), output=None)

    def draw(case, seed):
        number = len(answers) + 1 if captured_with else 0
        data = {"x": (torch.tensor(number),), "scale": 10 * (number // 2)}
        return Trial(data, Work(1, 1), lambda _, output: answers.append(output) or [])

    monkeypatch.setattr(measure, "Captured", capture)
    measure.time_case(SimpleNamespace(draw=draw), Case("c", {}, repetitions=4), 7, [lambda data: data], Replays())
    assert answers == [0, 20, 30, 80] and captured_with == [(0, 0), (10, 1), (20, 3)]
