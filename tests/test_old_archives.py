"""What a release has written opens in every later one. `data/` keeps a frozen archive of each format version."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from kernelproof.plugin.registry import load_board, plugin_entries
from support.archives import MOE, REPOSITORY, edited, judge_output, kernelproof, last_rerun, snapshot
from support.boards import install
from support.made_up import made_up_run
from support.signing import needs_ssh


@pytest.fixture
def first_format(tmp_path):
    with tarfile.open(REPOSITORY / "tests" / "data" / "format_1.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path / "archive"


def test_an_archive_of_format_1_is_verified_and_reported(first_format, tmp_path):
    outcome = kernelproof("verify", first_format, "--strict")
    assert outcome.status == 0 and "muse_moe_w4a16" in outcome.out
    assert kernelproof("report", first_format, "--out", tmp_path / "page.html").status == 0


@needs_ssh
def test_its_signed_statement_still_matches_its_run(first_format, tmp_path):
    (tmp_path / "nobody").touch()
    assert (
        "1 by keys that are not on the list"
        in kernelproof("verify", first_format, "--signers", tmp_path / "nobody", "--json").out
    )


def test_an_archive_with_a_ledger_probes_and_an_integration_audit_is_still_promoted(promoted):
    outcome = kernelproof("verify", promoted, "--strict", "--verbose")
    assert outcome.status == 0 and " promoted" in outcome.out and "2.839x" in outcome.out


@needs_ssh
def test_publishing_migrates_it_and_keeps_every_record_and_signature(first_format, tmp_path):
    (tmp_path / "nobody").touch()
    before = {content for path, content in snapshot(first_format).items() if path.parts[0] == "results"}
    assert kernelproof("publish", judge_output(tmp_path), "--archive", first_format).status == 0
    assert before <= set(snapshot(first_format).values())
    assert json.loads((first_format / "boards" / MOE / "RESULT.json").read_text())["format_version"] == 3
    outcome = kernelproof("verify", first_format, "--signers", tmp_path / "nobody", "--json")
    assert (
        outcome.status == 0 and "1 by keys that are not on the list" in outcome.out and "before: 2.771x" in outcome.out
    )


def test_publishing_another_board_migrates_those_that_are_there(promoted, tmp_path):
    assert kernelproof("publish", judge_output(tmp_path, "muse_bf16_proj"), "--archive", promoted).status == 0
    result = json.loads((promoted / "boards" / MOE / "RESULT.json").read_text())
    assert (result["format_version"], result["track"], result["protocol"]["name"]) == (3, "h200", "graph")
    assert " promoted" in kernelproof("verify", promoted, "--strict").out


def test_a_rerun_of_format_1_on_another_gpu_has_the_h200s_floors_and_still_holds(promoted, tmp_path):
    with edited(rerun := Path(shutil.copy(last_rerun(promoted), tmp_path))) as document:
        document["machine"]["gpu"] = "NVIDIA H100 80GB HBM3"
    assert "not comparable" in kernelproof("publish", "--rerun", rerun, "--archive", promoted).out
    assert kernelproof("verify", promoted).status == 0


def test_an_archive_of_format_2_holds_with_nominal_figures_until_a_publication_changes_them(tmp_path):
    with tarfile.open(REPOSITORY / "tests" / "data" / "format_2.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    root = tmp_path / "archive"
    shown = [root / "README.md", root / "docs" / "speedups.svg"]
    assert kernelproof("verify", root, "--strict").status == 0
    before = [path.read_text() for path in shown]
    assert kernelproof("publish", judge_output(tmp_path, "muse_bf16_proj"), "--archive", root).status == 0
    assert all("Best public source" in path.read_text() for path in shown) and "Best public source" not in "".join(
        before
    )
    assert kernelproof("verify", root).status == 0


def test_a_plugins_archive_of_format_1_opens_and_needs_the_plugin_no_more_once_it_is_migrated(tmp_path, monkeypatch):
    """The board has no bounds and a name that kernelproof has taken since, so today's judge would refuse it."""
    with tarfile.open(REPOSITORY / "tests" / "data" / "board_of_format_1.tar.xz") as packed:
        packed.extractall(tmp_path / "site", filter="data")
    (archive := tmp_path / "theirs").mkdir()
    with monkeypatch.context() as patch:
        install(tmp_path / "site", "small_ops", patch)
        board = load_board(*plugin_entries("small_ops").values())
        assert kernelproof("publish", made_up_run(board, tmp_path, format_version=1), "--archive", archive).status == 0
        kernelproof("starter", "small_ops").assert_one_line(2, "claims", "rename")
    outcome = kernelproof("verify", archive)
    assert outcome.status == 0 and "small_ops" in outcome.out and "no evidence" in outcome.out
