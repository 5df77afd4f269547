import gzip
import itertools
import os
import shutil
import subprocess
import sys

import pytest

from kernelproof.archive import ledger, transaction
from kernelproof.records.files import read_record
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.rules.reruns import compare_with_record
from kernelproof.rules.search import attempt_of
from support.archives import (
    MOE,
    REPOSITORY,
    broken_links,
    edited,
    judge_output,
    kernelproof,
    regenerate_checksums,
    slow_down,
    snapshot,
    with_ending,
)


@pytest.fixture
def run(tmp_path):
    return judge_output(tmp_path)


def test_publishing_into_an_empty_folder_gives_the_published_record(run, tmp_path):
    (root := tmp_path / "new").mkdir()
    published = read_record(Result, REPOSITORY / "boards" / MOE / "RESULT.json").model_dump(mode="json")
    note = ["--baseline-note", published["baseline_note"]] if published["baseline_note"] else []
    # The publisher's ledger also had the reruns that were made before publishing.
    stored = [read_record(Run, path) for path in (REPOSITORY / "results" / MOE / "reruns").iterdir()]
    reruns = [own for own in stored if own.submission_sha256 == published["submission_sha256"]]
    for rerun in sorted(reruns, key=lambda own: own.finished_at)[: published["search"]["runs"] - 1]:
        ledger.note(attempt_of(rerun, published["ast_digest"]))
    assert kernelproof("publish", run, "--archive", root, *note, "--json").json() == published
    assert broken_links(root) == set()


def test_publishing_keeps_the_prose_and_the_other_boards(run, archive):
    slow_down(run, "runs_ns", 1.1)
    before = snapshot(archive)
    assert kernelproof("publish", run, "--archive", archive).status == 0
    assert broken_links(archive) == set()
    changed = {str(path) for path, content in snapshot(archive).items() if before.get(path, content) != content}
    assert changed == {"README.md", "SHA256SUMS", f"results/{MOE}/run.json", f"results/{MOE}/index.json"} | {
        f"boards/{MOE}/{name}" for name in ("README.md", "RESULT.json")
    }
    assert "## Designs that lose" in (archive / "boards" / MOE / "README.md").read_text()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mode": "quick"}, "quick run"),
        ({"baseline": None}, "no SGLang baseline"),
        ({"summary": {"passed": False}}, "did not pass"),
        ({"machine": None}, "names no machine"),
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
def test_an_interruption_at_any_rename_leaves_the_archive_as_it_was(
    run, experts_archive, monkeypatch, into_empty_folder
):
    slow_down(run, "runs_ns", 1.1)
    archive = experts_archive / "empty" if into_empty_folder else experts_archive
    archive.mkdir(exist_ok=True)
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
    assert allowed == (14 if into_empty_folder else 12)  # the journal at each stage, and each file that changes


KILLED_PART_WAY = """
import itertools, os
from kernelproof.cli.app import main
calls, replace = itertools.count(), os.replace
os.replace = lambda *paths: os._exit(9) if next(calls) == 7 else replace(*paths)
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


def test_a_killed_publish_undoes_nothing_that_was_restored_or_pulled_afterwards(run, experts_archive, tmp_path_factory):
    archive, upstream = experts_archive, tmp_path_factory.mktemp("upstream") / "archive"
    shutil.copytree(archive, upstream, ignore=shutil.ignore_patterns("upstream*"))
    slow_down(run, "runs_ns", 1.1)
    assert subprocess.run([sys.executable, "-c", KILLED_PART_WAY, "publish", run, "--archive", archive]).returncode == 9
    assert kernelproof("publish", run, "--archive", upstream).status == 0
    with (upstream / "README.md").open("a") as readme:
        readme.write("New prose.\n")
    for folder in ("boards", "results"):
        shutil.rmtree(archive / folder)
    shutil.copytree(upstream, archive, dirs_exist_ok=True)
    assert (archive / ".publishing").is_dir() and kernelproof("verify", archive).status == 0
    with transaction.exclusive(archive):
        assert snapshot(archive) == snapshot(upstream)


def test_rolling_back_writes_no_bytes_and_spares_a_file_that_was_edited(tmp_path, monkeypatch):
    kept, deleted, edited_since, added = (tmp_path / name for name in ("kept", "in/deleted", "edited", "new/added"))
    deleted.parent.mkdir()
    for path in (kept, deleted, edited_since):
        path.write_text("old")
    kept.chmod(0o640)
    with transaction.exclusive(tmp_path):
        transaction.write_changes(tmp_path, {deleted: None, kept: b"first", edited_since: b"new", added: b"new"})
        transaction.write_changes(tmp_path, {kept: b"second", added: b"newer"})
        edited_since.write_text("the user's")
        monkeypatch.setattr(type(tmp_path), "open", lambda path, mode="r": open(path, mode) if "r" in mode else 1 / 0)  # noqa: SIM115
    monkeypatch.undo()
    assert [path.read_text() for path in (kept, deleted, edited_since)] == ["old", "old", "the user's"]
    assert kept.stat().st_mode & 0o777 == 0o640 and not added.parent.exists()


def test_verify_tells_a_publication_under_way_from_a_killed_one(experts_archive):
    with transaction.exclusive(experts_archive):
        transaction.write_changes(experts_archive, {experts_archive / "README.md": b"half done"})
        kernelproof("verify", experts_archive).assert_one_line(2, "under way")


def test_a_fifo_as_the_journal_is_refused(run, experts_archive):
    (experts_archive / ".publishing").mkdir()
    os.mkfifo(experts_archive / ".publishing" / "journal.json")
    for command in (["publish", run, "--archive"], ["verify"]):
        kernelproof(*command, experts_archive).assert_one_line(2, "no publish in this folder wrote it")


def test_finders_notes_break_no_archive(archive):
    for folder in [path for name in ("boards", "results") for path in (archive / name).glob("**/")]:
        (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    assert broken_links(archive) == set()
    with (archive / "SHA256SUMS").open("a") as checksums:
        checksums.write(f"{'0' * 64}  boards/.DS_Store\n")
    assert broken_links(archive) == set()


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


@pytest.mark.parametrize("command", [["publish"], ["publish", "--rerun"], ["attest", "--key", "key"]])
def test_an_archive_that_was_already_broken_is_refused_and_stays_broken(run, archive, command):
    with (archive / "boards" / "muse_bf16_proj" / "submission.py").open("a") as shown:
        shown.write("# An edit.\n")
    before = snapshot(archive)
    kernelproof(*command, run, "--archive", archive).assert_one_line(
        1, "already broken", "muse_bf16_proj/submission.py"
    )
    assert snapshot(archive) == before


@pytest.mark.parametrize("is_new", [False, True])
def test_a_missing_marker_costs_no_prose(run, archive, is_new):
    text = (archive / "README.md").read_text() + "<!-- figures: written by `kernelproof publish` -->\nProse.\n"
    (root := archive / "new" if is_new else archive).mkdir(exist_ok=True)
    (root / "README.md").write_text(text)
    for _ in range(2):
        kernelproof("publish", run, "--archive", root).assert_one_line(2, "README.md")
    assert (root / "README.md").read_text() == text


@pytest.mark.parametrize("journal", ["", "[]", f'["results/{MOE}/run.json"]', '{"inode": 1, "files": ["README.md"]}'])
def test_a_journal_that_came_with_the_archive_is_not_obeyed(run, archive, journal):
    (archive / ".publishing").mkdir()
    (archive / ".publishing" / "journal.json").write_text(journal)
    before = snapshot(archive)
    kernelproof("publish", run, "--archive", archive).assert_one_line(2, "no publish in this folder wrote it")
    assert snapshot(archive) == before


def test_no_output_lands_in_an_archive(archive, tmp_path):
    (link := tmp_path / "link.json").symlink_to(record := archive / "results" / MOE / "run.json")
    before, submission = snapshot(archive), archive / "boards" / MOE / "submission.py"
    for command in (
        ["judge", submission, "--device", "cpu", "--out", record],
        ["judge", submission, "--device", "cpu", "--out", link],
        ["judge", submission, "--device", "cpu", "--out", archive / "results"],
        ["profile", submission, "--svg", archive / "boards" / "muse_decode_layer" / "timeline.svg"],
        ["bundle", "muse_bf16_proj", "--out", submission.parent],
    ):
        kernelproof(*command).assert_one_line(2, "would break the checksums")
    assert snapshot(archive) == before


def test_the_same_program_with_another_comment_keeps_its_team_its_evidence_and_its_status(promoted, tmp_path):
    run = judge_output(tmp_path, root=promoted)
    with edited(promoted / "boards" / MOE / "RESULT.json") as result:
        result["team"] = "visitors"
    regenerate_checksums(promoted)
    with edited(run) as document:
        old = document["submission_sha256"]
    source = with_ending(run, b"# a comment\n")
    assert kernelproof("publish", run, "--archive", promoted, "--json").json()["team"] == "visitors"
    audit = kernelproof("verify", promoted, "--history", "--json").out
    assert '"status": "promoted"' in audit and audit.count(f"of earlier bytes of this program, {old[:12]}") == 3
    (promoted / "results" / MOE / "earlier" / f"{old}.py.gz").write_bytes(gzip.compress(source))
    regenerate_checksums(promoted)
    assert broken_links(promoted) == {(MOE, "reruns"), (MOE, "integration")}


def test_text_from_a_record_stays_text_in_the_terminal_and_in_markdown(run, tmp_path):
    (root := tmp_path / "new").mkdir()
    text = "\x1b[2J<script>[a](javascript:b)<!-- end of figures -->"
    assert kernelproof("publish", run, "--archive", root, "--team", text, "--baseline-note", text).status == 0
    for readme in (root / "README.md", root / "boards" / MOE / "README.md"):
        assert not any(active in readme.read_text() for active in ("\x1b", "<script", "](javascript"))
    assert not broken_links(root)
    with edited(root / "boards" / MOE / "RESULT.json") as result:
        result["gpu"] = "\x1b[2J\nCONSISTENT: all"
    printed = kernelproof("verify", root).out
    assert "gpu is \\x1b[2J\\nCONSISTENT" in printed and "\x1b" not in printed and "\nCONSISTENT" not in printed
