"""`judge NEW --against OLD`."""

import shutil
from pathlib import Path
from statistics import median

import pytest

from kernelproof.plugin.registry import find_board
from support.archives import MOE, REPOSITORY, kernelproof
from support.boards import install_scaffold

MAIN = """
import time, rows
def kernel_fn(data):
    import pace  # only now, when the other solution has been imported too
    time.sleep(pace.SECONDS)
    return rows.kernel_fn(data){}
"""
OPERATOR = """
import torch
@torch.library.custom_op("mine::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
"""


@pytest.fixture(autouse=True)
def board(tmp_path, monkeypatch):
    install_scaffold(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)


def solution(name, seconds=0, ending=""):
    """Folders of the same file names, which must not get each other's modules."""
    (folder := Path(name)).mkdir()
    (folder / "solution.toml").write_text('board = "fresh"\nentry = "main.py"\n')
    (folder / "main.py").write_text(MAIN.format(ending))
    (folder / "pace.py").write_text(f"SECONDS = {seconds}\n")
    shutil.copy(find_board("fresh").starter, folder / "rows.py")
    return folder


def against(new, old, *more):
    return kernelproof("judge", new, "--against", old, "--device", "cpu", "--quick", *more)


def test_each_case_has_the_old_time_over_the_new_with_an_interval():
    found = against(solution("new", 0.002), solution("old", 0.02), "--json").json()
    assert found["passed"] and found["cases"] and not Path("runs").exists()
    for figures in (*found["cases"], found["total"]):
        assert 1 < figures["ratio_ci95"][0] <= figures["ratio"] <= figures["ratio_ci95"][1]
    for case in found["cases"]:
        assert 2e6 < min(case["new_runs_ns"]) < 2e7 < min(case["old_runs_ns"])
        assert case["ratio"] == pytest.approx(median(case["old_runs_ns"]) / median(case["new_runs_ns"]))
    outcome = against("old", "new", "--case", "16 rows")
    assert outcome.status == 0 and outcome.out.splitlines()[-1].split()[::5] == ["total", "slower"]


@pytest.mark.parametrize(
    ("role", "ending", "words"),
    [
        ("new", " + 1", "FAILED"),
        ("old", " + 1", "FAILED"),
        ("old", " + missing", "NameError"),
        ("old", "\nimport socket\nsocket.socket().bind(('127.0.0.1', 0))", "INVALID"),
    ],
)
def test_a_failure_names_the_solution_that_it_is_in(role, ending, words):
    outcome = against(*(solution(name, ending=ending * (name == role)) for name in ("new", "old")))
    assert outcome.status == 1 and f"in the {role} solution" in outcome.out and words in outcome.out
    assert "total" not in outcome.out


def test_two_solutions_may_define_operators_of_one_name():
    assert against(*(solution(name, ending=OPERATOR) for name in ("new", "old"))).status == 0


def test_what_cannot_be_compared_gets_one_line():
    new, experts = solution("new"), REPOSITORY / "boards" / MOE / "submission.py"
    against(new, experts).assert_one_line(2, "solves fresh", MOE)
    against(experts, experts).assert_one_line(2, "not timed on a CPU")
    against(new, "absent.py").assert_one_line(2, "absent.py")
    against(new, new, "--case", "hidden 1").assert_one_line(2, "only scored cases")
    against(new, new, "--out", "run.json").assert_one_line(2, "saves no run")
