import itertools
import json
import os
import subprocess
import sys

import pytest

from kernelproof.archive.records import Result, Run
from kernelproof.archive.reruns import compare_with_record
from kernelproof.archive.rules import summarise
from kernelproof.problems.registry import BOARDS
from kernelproof.scoring.score import score_case
from support.archives import MOE, REPOSITORY, broken_links, edited, judge_output, kernelproof, snapshot


@pytest.fixture
def run(tmp_path):
    return judge_output(tmp_path)


def slow_down(path, side, factor):
    """A consistent run in which one side took longer."""
    record = Run.model_validate_json(path.read_text())
    for benchmark in record.benchmarks:
        setattr(benchmark, side, [round(ns * factor) for ns in getattr(benchmark, side)])
        vars(benchmark).update(vars(score_case(benchmark.samples())))
    record.summary = summarise(BOARDS[MOE], record.benchmarks, record.bootstrap_seed)
    path.write_text(record.model_dump_json())
    return record


def test_publishing_into_an_empty_folder_gives_the_published_record(run, tmp_path):
    (root := tmp_path / "new").mkdir()
    published = json.loads((REPOSITORY / "boards" / MOE / "RESULT.json").read_text())
    note = ["--baseline-note", published["baseline_note"]] if published["baseline_note"] else []
    assert kernelproof("publish", run, "--archive", root, *note, "--json").json() == published
    assert broken_links(root) == set()


def test_publishing_keeps_the_prose_and_the_other_boards(run, archive):
    slow_down(run, "runs_ns", 1.1)
    before = snapshot(archive)
    assert kernelproof("publish", run, "--archive", archive).status == 0
    assert broken_links(archive) == set()
    changed = {str(path) for path, content in snapshot(archive).items() if before[path] != content}
    assert changed == {"README.md", "SHA256SUMS", f"results/{MOE}/run.json"} | {
        f"boards/{MOE}/{name}" for name in ("README.md", "RESULT.json")
    }
    assert "## Designs that lose" in (archive / "boards" / MOE / "README.md").read_text()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mode": "quick"}, "quick run"),
        ({"baseline": None}, "no SGLang baseline"),
        ({"summary": {"passed": False}}, "did not pass"),
        ({"machine": None}, "no GPU"),
        ({"submission_sha256": "0" * 64}, "does not hash"),
    ],
)
def test_a_run_that_does_not_qualify_changes_nothing(run, archive, change, words):
    with edited(run) as document:
        document |= change
    before = snapshot(archive)
    kernelproof("publish", run, "--archive", archive).assert_one_line(1, words)
    assert snapshot(archive) == before


def test_a_baseline_far_from_the_official_one_needs_a_reason(run, archive):
    slow_down(run, "baseline_runs_ns", 1.2)
    kernelproof("publish", run, "--archive", archive).assert_one_line(1, "--baseline-note")
    assert kernelproof("publish", run, "--archive", archive, "--baseline-note", "A slow machine.").status == 0
    assert "A slow machine." in (archive / "boards" / MOE / "README.md").read_text()


@pytest.mark.parametrize("into_empty_folder", [False, True])
def test_an_interruption_at_any_rename_leaves_the_archive_as_it_was(run, archive, monkeypatch, into_empty_folder):
    slow_down(run, "runs_ns", 1.1)
    if into_empty_folder:
        (archive := archive / "empty").mkdir()
    before, replace = snapshot(archive), os.replace
    for allowed in itertools.count():
        calls = itertools.count()

        def interrupted(*paths, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            replace(*paths)

        monkeypatch.setattr(os, "replace", interrupted)
        if kernelproof("publish", run, "--archive", archive).status == 0:
            break
        assert snapshot(archive) == before
    assert allowed == 8  # the journal and seven files


KILLED_PART_WAY = """
import itertools, os
from kernelproof.cli.app import main
calls, replace = itertools.count(), os.replace
os.replace = lambda *paths: os._exit(9) if next(calls) == 5 else replace(*paths)
main()
"""


def test_a_killed_publish_is_reported_and_then_undone(run, archive, tmp_path):
    slow_down(run, "runs_ns", 1.1)
    before = snapshot(archive)
    assert subprocess.run([sys.executable, "-c", KILLED_PART_WAY, "publish", run, "--archive", archive]).returncode == 9
    kernelproof("verify", archive).assert_one_line(2, "killed part-way")
    refused = kernelproof("publish", judge_output(tmp_path), "--rerun", "--archive", archive)
    refused.assert_one_line(1, "the published run itself")
    assert snapshot(archive) == before


@pytest.mark.parametrize(("factor", "outcome"), [(1.02, "reproduced"), (1.1, "not reproduced")])
def test_a_rerun_is_stored_whatever_it_shows(run, archive, factor, outcome):
    slow_down(run, "runs_ns", factor)
    reruns = archive / "results" / MOE / "reruns"
    before = len(list(reruns.glob("*")))
    assert kernelproof("publish", run, "--rerun", "--archive", archive, "--json").json()["outcome"] == outcome
    assert len(list(reruns.glob("*"))) == before + 1
    assert broken_links(archive) == set()


def test_a_rerun_on_another_gpu_is_not_comparable(run):
    rerun = slow_down(run, "runs_ns", 1.3)
    rerun.machine.gpu = "NVIDIA H100 80GB HBM3"
    result = Result.model_validate_json((REPOSITORY / "boards" / MOE / "RESULT.json").read_text())
    assert compare_with_record(result, None, rerun).outcome == "not comparable"
