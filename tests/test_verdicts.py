"""A verdict says what happened, and a record holds or names all the code that ran."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from kernelproof.plugin.registry import find_board
from support.archives import edited, kernelproof, steadied
from support.boards import ONE_OUTPUT, install_board, install_scaffold
from support.submissions import PROJECTIONS, judge

ADDS_ONE = """
def baseline(data):
    return data["x"] + 1

def draw(draws, n):
    data = {"x": draws.normal(n)}
    return data, lambda _, out: compare("out", out, data["x"] + 1, 0), {}
"""
TIMED = 'protocol="eager", small_scored=(Case("timed", {"n": 8}),)'


def changed_board(folder, monkeypatch, old, new, fields=TIMED):
    install_board(folder, monkeypatch, ADDS_ONE, fields)
    cases = folder / "site" / "own" / "cases.py"
    assert old in cases.read_text()
    cases.write_text(cases.read_text().replace(old, new))


def adding(name="kernel_fn"):
    return f"# okc: problem=own\ndef {name}(data):\n    return data['x'] + 1\n"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """`mykernels.py`, which solves the scaffold's board, in a folder on PYTHONPATH."""
    install_scaffold(tmp_path, monkeypatch)
    (folder := tmp_path / "library").mkdir()
    shutil.copy(find_board("fresh").starter, folder / "mykernels.py")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    (tmp_path / "archive").mkdir()
    return folder


def published(folder):
    outcome, run = judge(folder, "# okc: problem=fresh\nimport torch\nfrom mykernels import kernel_fn")
    assert outcome.status == 0
    return kernelproof("publish", steadied(folder / "run.json"), "--archive", folder / "archive"), run


def test_a_run_that_imported_a_loose_module_cannot_be_published(tmp_path, library):
    outcome, run = published(tmp_path)
    outcome.assert_one_line(1, "cannot be published", "`mykernels`", "solution.toml")
    assert run["outside_modules"] == ["mykernels"] and str(tmp_path) not in json.dumps(run)


def test_a_package_with_no_init_file_can_be_imported_at_second_hand_and_is_named_by_its_top(tmp_path, library):
    (library / "spaced").mkdir()
    (library / "mykernels.py").rename(library / "spaced" / "inner.py")
    (library / "mykernels.py").write_text("from spaced.inner import kernel_fn")
    assert published(tmp_path)[1]["outside_modules"] == ["mykernels", "spaced"]


def test_an_installed_distribution_is_recorded_and_its_absence_is_no_failure_of_a_rerun(tmp_path, library):
    (info := library / "my_kernels-1.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-kernels\nVersion: 1.2\n")
    (info / "RECORD").write_text("mykernels.py,,\n")
    outcome, run = published(tmp_path)
    assert outcome.status == 0 and run["distributions"]["my-kernels"] == "1.2" and "torch" in run["distributions"]

    (library / "mykernels.py").unlink()
    audit = kernelproof("verify", tmp_path / "archive", "--rerun", "--out", tmp_path / "again", "--json")
    (rerun,) = audit.json()["reruns"]
    assert (audit.status, rerun["outcome"]) == (0, "not comparable") and "cannot be checked here" in rerun["detail"]


def test_a_library_that_is_not_installed_cannot_be_checked_here(tmp_path):
    outcome, run = judge(tmp_path, PROJECTIONS.format("pass") + "import not_installed.anywhere")
    outcome.assert_one_line(2, "cannot be checked here", "`not_installed`")
    assert run is None


def test_a_part_that_an_installed_library_lacks_is_the_submissions_error(tmp_path):
    assert "FAILED: error" in judge(tmp_path, PROJECTIONS.format("pass") + "import torch.no_such_part")[0].out


@pytest.mark.parametrize("full", ["the output's", "the scratch space's"])
def test_a_full_disk_is_found_before_the_run(tmp_path, monkeypatch, full):
    usage, folder = shutil.disk_usage, tmp_path if full == "the output's" else Path(tempfile.gettempdir())
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage(path)._replace(free=1 << (10 if path == folder else 40))
    )
    outcome, run = judge(tmp_path, PROJECTIONS.format("pass"))
    outcome.assert_one_line(2, f"{folder}: No space left")
    assert run is None


def test_the_entry_point_that_a_board_names_is_the_one_that_is_called(tmp_path, monkeypatch):
    changed_board(tmp_path, monkeypatch, '("kernel_fn",)', '("custom_kernel",)')
    outcome, run = judge(tmp_path, adding("custom_kernel") + "def kernel_fn(data): 1 / 0", "--quick")
    assert outcome.status == 0 and run["benchmarks"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('("kernel_fn",)', '("kernel_fn", "other")', "must name one function to time"),
        ('("kernel_fn",)', '("prepare", "kernel_fn")', "if it has weights, and only then"),
        ("Work(0, 0),", "Work(64, 0),", "0 bytes, where `least_work` gives 64"),
        ("Work(0, 0),", "Work(0, 0), most_work=lambda case: Work(-1, 0),", "most_work.bytes"),
        ('error_bounds("out",', 'error_bounds("other",', "which the board does not allow"),
        ('error_bounds("out",', 'error_bounds(params["typo"],', "cannot describe its cases: KeyError"),
        ("Work(0, 0),", 'Work(0, 0), small_varied=varying(["y"], {"n": 5}),', "varies `y`"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_board_that_contradicts_itself_is_refused_by_judge_and_not_only_by_publish(
    tmp_path, monkeypatch, old, new, words
):
    changed_board(tmp_path, monkeypatch, old, new)
    judge(tmp_path, adding() + "other = prepare = kernel_fn")[0].assert_one_line(2, words)


def test_a_board_whose_check_passes_anything_is_at_fault_and_not_the_submission(tmp_path, monkeypatch):
    install_board(
        tmp_path, monkeypatch, ADDS_ONE.replace("+ 1, 0)", "+ 1, 1e9)"), bounds=ONE_OUTPUT.replace("0.01", "1e9")
    )
    judge(tmp_path, adding())[0].assert_one_line(2, "cannot tell right from wrong")


def test_a_baseline_that_misses_one_draw_of_a_test_is_given_another(tmp_path, monkeypatch):
    misses_once = (
        ADDS_ONE
        + "    \nright, calls = baseline, []\nbaseline = lambda d: right(d) + (calls.append(1) or len(calls) == 2)"
    )
    install_board(tmp_path, monkeypatch, misses_once)
    outcome, run = judge(tmp_path, adding())
    assert outcome.status == 0 and run["tests"][0]["redraws"] == 1


def test_a_run_without_the_boards_varied_inputs_cannot_be_published(tmp_path, monkeypatch):
    install_scaffold(tmp_path, monkeypatch)
    judge(tmp_path, find_board("fresh").starter.read_text())
    with edited(steadied(tmp_path / "run.json")) as run:
        assert run["probes"].pop()["name"] == "varied 5 negative"
    kernelproof("publish", tmp_path / "run.json", "--archive", tmp_path).assert_one_line(1, "lacks some of the probes")
