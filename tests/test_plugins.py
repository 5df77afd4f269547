"""Boards from other packages, really installed, and boards as Harbor tasks."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelproof.plugin.registry import find_board
from support.archives import MOE, REPOSITORY, edited, judge_output, kernelproof
from support.boards import install
from support.interpreted import run_python
from support.made_up import made_up_run
from support.manual import commands_of, named_example, run_command
from support.suites import BOARDS, SHIPPED

HARBOR = Path(sys.prefix, "harbor", "bin", "python")
NAMES = ["my_rows", "top_k"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    assert kernelproof("new-board", "my_rows", "--out", folder / "my_rows").status == 0
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"
    run_python("-m", "pip", "install", *options, folder / "my_rows", REPOSITORY / "examples" / "top_k")
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    importlib.invalidate_caches()
    return site


@pytest.mark.parametrize("name", NAMES)
def test_an_installed_board_is_listed(installed, name):
    assert name in [board["name"] for board in kernelproof("boards", "--json").json()["boards"]]


def test_the_example_boards_starter_passes(installed, tmp_path):
    assert kernelproof("judge", find_board("top_k").starter, "--device", "cpu", "--out", tmp_path).status == 0


def test_a_new_board_is_attacked_judged_published_and_rerun_as_the_docs_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in commands_of(named_example("new board")):
        if words[0] == "pip":  # the fixture `site` has the real pip install such a package
            install(tmp_path / "my_board" / "src", "my_board", monkeypatch)
        else:
            run_command(words)


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("lengths + 1", "lengths", "lengths wrong elements"),
        ("lengths + 1", "lengths.long() + 1", "lengths has dtype torch.int64"),
        (
            'q, k = data["q"], data["k"]',
            'q, k = (data[x].as_strided(data[x].shape, data[x].contiguous().stride()) for x in "qk")',
            "queries error",
        ),
        (").bfloat16(), factors", ").bfloat16()", "must be a tuple of output, factors"),
    ],
    ids=["an integer", "its dtype", "strides", "one output"],
)
def test_small_ops_holds_submissions_to_its_integers_strides_and_outputs(tmp_path, right, wrong, words):
    (tmp_path / "s.py").write_text(find_board("small_ops").starter.read_text().replace(right, wrong))
    outcome = kernelproof("judge", tmp_path / "s.py", "--device", "cpu", "--out", tmp_path)
    assert outcome.status == 1 and words in outcome.out


@pytest.mark.parametrize("name", NAMES)
def test_a_plugins_run_is_published_beside_the_others_and_audited_without_torch(installed, name, archive, tmp_path):
    result = kernelproof(
        "publish", made_up_run(find_board(name), tmp_path, format_version=3), "--archive", archive, "--json"
    ).json()
    assert result["speedup"] == 1.5 and result["score_us"] == {"my_rows": 400, "top_k": 200}[name]
    assert "the board has no official one" in (archive / "boards" / name / "README.md").read_text()
    audit = "import sys; sys.modules['torch'] = None; from kernelproof.cli.app import main; main()"
    assert re.search(f"{name} +1.50x", run_python("-c", audit, "verify", archive, "--strict"))
    assert kernelproof("report", archive, "--out", tmp_path / "page.html").status == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [("My-Board", "cannot name"), (MOE, "already"), ("json", "Python package"), ("class", "cannot name")],
)
def test_a_name_that_would_not_work_gets_one_line(name, words, tmp_path):
    kernelproof("new-board", name, "--out", tmp_path / "new").assert_one_line(2, words)
    assert not any(tmp_path.glob("new*"))


@pytest.mark.parametrize("command", [("new-board", "fresh_board"), ("export-harbor", MOE)])
def test_a_folder_that_has_files_is_left_alone(command, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    kernelproof(*command, "--out", tmp_path).assert_one_line(2, "already there")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_broken_plugin_is_named_and_spares_the_other_boards(tmp_path, monkeypatch):
    (info := tmp_path / "broken-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\n")
    (info / "entry_points.txt").write_text("[kernelproof.boards]\nbroken = nowhere:BOARD\n")
    monkeypatch.syspath_prepend(tmp_path)
    kernelproof("redteam", "broken").assert_one_line(2, "nowhere:BOARD", "ModuleNotFoundError")
    listing = kernelproof("boards")
    assert listing.status == 0 and MOE in listing.out and "nowhere:BOARD" in listing.err


def export(name, folder):
    assert kernelproof("export-harbor", name, "--out", folder / name).status == 0
    return folder / name


@pytest.mark.skipif(not HARBOR.exists(), reason="needs Harbor; `make harbor` installs it")
def test_harbors_own_loader_accepts_every_board(installed, tmp_path):
    tasks = [export(name, tmp_path) for name in (*SHIPPED, "top_k")]
    load = "from harbor.models.task.task import Task\nimport sys\nfor t in map(Task, sys.argv[1:]):\n"
    load += "    print(t.name, t.config.environment.gpus, Task.is_valid_dir(t.task_dir), 'Floor (us)' in t.instruction)"
    printed = subprocess.run([HARBOR, "-I", "-c", load, *tasks], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [f"kernelproof/{task.name} 1 True True" for task in tasks]


def test_a_task_has_the_starter_and_nothing_of_the_answer(tmp_path):
    task = export(MOE, tmp_path)
    assert (task / "environment" / "submission.py").read_bytes() == BOARDS[MOE].starter.read_bytes()
    files = [path for path in task.rglob("*") if path.is_file()]
    assert not (task / "solution").exists() and not [path for path in files if b"gluon.jit" in path.read_bytes()]
    assert not [path for path in files if path.name in ("RESULT.json", "run.json", "judged.py.gz")]


def grade(task, submission, *options):
    environment = {
        "SUBMISSION": str(submission),
        "LOGS": str(task / "logs"),
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    }
    subprocess.run([task / "tests" / "test.sh", *options], env=environment, check=True, capture_output=True)
    return float((task / "logs" / "reward.txt").read_text())


def test_the_grader_brings_its_own_judge_and_gives_nothing_without_a_full_passed_run(installed, tmp_path):
    task = export("top_k", tmp_path)
    assert grade(task, task / "environment" / "submission.py", "--device", "cpu") == 0
    assert json.loads((task / "logs" / "run.json").read_text())["summary"]["passed"]
    assert grade(task, tmp_path / "missing.py") == 0


def test_the_reward_is_the_speedup_on_the_tasks_own_board(tmp_path):
    reward, run = export(MOE, tmp_path) / "tests" / "reward.py", judge_output(tmp_path)
    assert float(run_python(reward, run)) == json.loads(run.read_text())["summary"]["speedup"]
    assert float(run_python(reward, judge_output(tmp_path, "muse_bf16_proj"))) == 0
    with edited(run) as shared:
        shared["conditions"]["other_processes"] = 1
    assert float(run_python(reward, run)) == 0


def test_the_printed_starter_is_a_submission_for_its_board():
    command = [sys.executable, "-m", "kernelproof", "starter", "small_ops"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert printed.startswith(b"# okc: problem=small_ops") and printed == find_board("small_ops").starter.read_bytes()
    kernelproof("starter", "nowhere").assert_one_line(2, 'unknown board "nowhere"')
