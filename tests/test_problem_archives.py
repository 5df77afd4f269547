"""A result for a problem that is not installed is published, audited and rerun from its archive alone."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest

from kernelproof.cli import runs
from kernelproof.records.files import content_digest
from support.archives import board_document, cpu_run, edited, kernelproof, steadied
from support.interpreted import run_python
from support.manual import commands_of, named_example, run_command
from support.problems import Example, example, judged, judged_plain
from support.signing import allowed_signers, needs_ssh, new_key

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from kernelproof.cli.app import main; main()"


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """Other tests run beside these, so each run is saved with nearly the same times. No two real runs are equal."""
    save_run, times_ns = runs.save_run, itertools.count(1_000_000)

    def save_steadied(judgement, out):
        for benchmark in judgement.run.benchmarks:
            benchmark.baseline_beside_ns = benchmark.baseline_alone_ns
            benchmark.runs_ns[:] = [next(times_ns)] * len(benchmark.runs_ns)
            benchmark.baseline_runs_ns[:] = [2_000_000] * len(benchmark.baseline_runs_ns)
        return steadied(save_run(judgement, out))

    monkeypatch.setattr(runs, "save_run", save_steadied)


@needs_ssh
def test_the_docs_go_from_two_files_to_a_signed_rerun_in_five_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (keys := tmp_path / ".ssh").mkdir()
    new_key(keys, "id_ed25519")
    files = [named_example("a plain problem"), named_example("a plain solution")]
    paths = [Path(block.text.splitlines()[0].removeprefix("# ")) for block in files]
    for path, block in zip(paths, files, strict=True):
        path.write_text(block.text)
    commands = commands_of(named_example("five commands"))
    assert len(commands) == 5
    for words in commands:
        words = [word.replace("~", str(tmp_path)) for word in words]
        run_command([str(next(Path().glob(word))) if "*" in word else word for word in words])
        for path in paths:  # nothing after the first command may need them
            path.unlink(missing_ok=True)

    (benchmark,) = json.loads(Path("run.json").read_text())["benchmarks"]
    assert benchmark["peer"]["name"].startswith("torch.compile") and len(benchmark["peer"]["runs_ns"]) == 30
    signers = allowed_signers(keys, "id_ed25519")
    audit = json.loads(run_python("-c", WITHOUT_TORCH, "verify", "acme", "--json", "--signers", signers))
    links = {link["link"]: link["status"] for link in audit["links"]}
    assert set(links.values()) == {"holds"} and links.keys() >= {"reruns", "signatures"}


def test_a_boards_folder_is_published_and_rerun_without_being_installed_or_imported(tmp_path, empty):
    project = tmp_path / "project"
    assert kernelproof("new-board", "unlisted", "--out", project).status == 0
    cases = project / "src" / "unlisted" / "cases.py"
    cases.write_text(cases.read_text().replace("for rows in (16, 128)", "for rows in (4,)"))
    solution = shutil.copy(cases.with_name("starter.py"), tmp_path)
    outcome, run = judged(Example(project, Path(solution)))
    assert outcome.status == 0 and len(run["hidden"]) == 6, outcome
    shutil.rmtree(project)

    assert kernelproof("publish", tmp_path / "run.json", "--archive", empty).status == 0
    kernelproof("verify", empty, "--rerun", "--out", tmp_path / "reruns")
    (rerun,) = (tmp_path / "reruns").glob("*.json")
    assert json.loads(rerun.read_text())["board_digest"] == run["board_digest"]
    assert "unlisted" not in sys.modules

    other = shutil.copy(rerun, tmp_path / "other.json")
    with edited(other) as document:
        document["board"]["origin"]["files"]["unlisted/problem.py"] += "reference = None\n"
        document["board_digest"] = content_digest(document["board"])
    kernelproof("publish", "--rerun", other, "--archive", empty).assert_one_line(1, "other source of the problem")
    assert "rerun stored" in kernelproof("publish", "--rerun", rerun, "--archive", empty).out


def test_a_reader_is_told_the_sizes_and_the_weaknesses_and_the_problems_text_stays_text(tmp_path, empty):
    source = '"""<script>"""\nimport torch\nn = 9\nget_inputs = lambda: [torch.rand(n)]\nreference = lambda x: 1e-9 * x'
    judged_plain(tmp_path, source, "kernel_fn = lambda x: 0 * x", "--set", "n=5")
    assert kernelproof("publish", tmp_path / "run.json", "--archive", empty).status == 0
    audit = kernelproof("verify", empty)
    assert audit.status == 0 and "an output of zeros passes" in audit.out and "No hidden shapes" in audit.out
    (readme,) = (path.read_text() for path in empty.glob("boards/**/cpu/*/README.md"))
    assert all(words in readme for words in ("n=5", "no floors and no hidden shapes", "an output of zeros passes"))
    assert kernelproof("report", empty, "--out", page := tmp_path / "page.html").status == 0
    assert "1e-9 * x" in page.read_text() and page.read_text().count("&lt;script&gt;") == 2


def test_the_archives_readme_spells_a_format_as_its_tool_does(tmp_path, empty):
    judged(example("GPU MODE", tmp_path))
    kernelproof("init", empty, "--team", "Acme")
    assert kernelproof("publish", tmp_path / "run.json", "--archive", empty).status == 0
    assert "### GPU MODE, on a CPU" in (empty / "README.md").read_text()


def test_a_run_of_a_shipped_board_cannot_say_that_its_board_has_no_hidden_cases(tmp_path, empty):
    run = cpu_run(tmp_path, board_document("small_ops") | {"has_hidden_cases": False}, hidden=[])
    kernelproof("publish", run, "--archive", empty).assert_one_line(1, "looser board", "no hidden cases")


@pytest.mark.parametrize("content", ['{"name": "a definition"}', "[1, 2]", "not JSON"])
def test_a_run_never_overwrites_a_json_file_that_is_no_run(tmp_path, content):
    (out := tmp_path / "definition.json").write_text(content)
    kernelproof("judge", out, "--problem", tmp_path, "--out", out).assert_one_line(2, out, "is no earlier run")
    assert out.read_text() == content


def test_a_run_never_overwrites_a_log_that_is_no_runs(tmp_path):
    (log := tmp_path / "notes.log").write_text("my notes")
    outcome = kernelproof("judge", "mine.py", "--problem", tmp_path, "--out", tmp_path / "notes.json")
    outcome.assert_one_line(2, log, "is no earlier run's log")
    assert log.read_text() == "my notes"


def test_a_run_may_overwrite_an_earlier_run(tmp_path):
    source = "import torch\nget_inputs = lambda: [torch.rand(4)]\nreference = lambda x: 2 * x"
    out = shutil.copy(cpu_run(tmp_path, board_document("small_ops")), tmp_path / "earlier.json")
    (tmp_path / "twice.py").write_text(source)
    (tmp_path / "mine.py").write_text("kernel_fn = lambda x: x + x")
    options = "--problem", tmp_path / "twice.py", "--device", "cpu", "--quick", "--no-peer", "--out", out
    assert kernelproof("judge", tmp_path / "mine.py", *options).status == 0
    assert json.loads(out.read_text())["problem"].startswith("twice")


def test_a_rerun_that_is_given_no_archive_is_not_blamed_for_it(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    run = cpu_run(tmp_path, board_document("small_ops"))
    kernelproof("publish", "--rerun", run, "--archive", folder).assert_one_line(2, folder, "is no archive")


def test_a_reworded_page_keeps_its_peak_memory_and_says_how_many_runs_were_disturbed(tmp_path, empty):
    source = "import torch\nget_inputs = lambda: [torch.rand(40_000)]\nreference = lambda x: 2 * x"
    judged_plain(tmp_path, source, "kernel_fn = lambda x: x + x")
    with edited(tmp_path / "run.json") as run:
        earlier = {name: run[name] for name in ("problem", "submission_sha256", "finished_at")} | {"verdict": "PASSED"}
        earlier |= {"ast_digest": "0" * 64, "gpu": None, "seed": 1, "speedup": 0.02, "is_disturbed": True}
        run["earlier_attempts"] = [earlier]
    assert kernelproof("publish", tmp_path / "run.json", "--archive", empty).status == 0
    (readme,) = empty.glob("boards/**/cpu/*/README.md")
    assert "The judge had marked 1 of those as disturbed" in readme.read_text()
    assert "| 0.15 | 0.15 |" in readme.read_text()
    readme.write_text(readme.read_text().replace("Self-judged on", "We judged it on"))
    assert kernelproof("verify", empty).status == 0
