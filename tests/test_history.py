"""What can no longer change a status is kept and hashed, and read only on request. `renew` blesses no evidence."""

import gzip
import json
import shutil

import pytest

from kernelproof.archive import evidence
from support.archives import (
    MOE,
    edited,
    judge_output,
    kernelproof,
    last_rerun,
    links_of,
    regenerate_checksums,
    slow_down,
    snapshot,
    with_ending,
)


@pytest.fixture
def republished(promoted, tmp_path):
    """Another program has replaced the one that had a rerun and an integration audit."""
    with_ending(run := judge_output(tmp_path, root=promoted), b"NEW = 1\n")
    assert kernelproof("publish", run, "--archive", promoted).status == 0
    return promoted


def history(archive):
    folder = archive / "results" / MOE
    return [folder / name for name in json.loads((folder / "index.json").read_text())["history"]]


def test_the_replaced_program_and_all_that_is_about_it_become_history(republished):
    assert sorted(path.parent.name for path in history(republished)) == ["earlier", "earlier", "integration", "reruns"]


def test_an_audit_reads_no_history_and_parses_no_program(republished, monkeypatch):
    read = []
    monkeypatch.setattr(evidence, "program_digest", read.append)
    for name in ("read_bytes", "read_stored"):
        reader = getattr(evidence, name)
        monkeypatch.setattr(evidence, name, lambda *own, reader=reader: read.append(own[-1]) or reader(*own))
    assert kernelproof("verify", republished, "--strict").status == 0
    assert {path.name for path in read} == {"run.json", "judged.py.gz"}


def test_every_audit_hashes_history(republished):
    with history(republished)[0].open("ab") as file:
        file.write(b" ")
    assert links_of(republished)["checksums"]["status"] == "broken"


def test_on_request_history_is_held_to_its_digests(republished):
    with edited(last_rerun(republished)) as rerun:
        rerun["seed"] += 1
    regenerate_checksums(republished)
    assert links_of(republished, "--history")["reruns"]["status"] == "broken"


def test_history_counts_again_when_its_program_returns(promoted, tmp_path):
    original = shutil.copytree(promoted, tmp_path / "original")
    for ending, status in ((b"NEW = 1\n", "candidate"), (b"", "promoted")):
        with_ending(run := judge_output(tmp_path, root=original), ending)
        kernelproof("publish", run, "--archive", promoted)
        assert kernelproof("verify", promoted, "--json").json()["boards"][0]["status"] == status


def test_an_index_that_hides_a_dispute_is_found_with_the_history(promoted, tmp_path):
    slow_down(rerun := shutil.copy(last_rerun(promoted), tmp_path / "slow.json"), "runs_ns", 1.3)
    kernelproof("publish", "--rerun", rerun, "--archive", promoted)
    with edited(index := promoted / "results" / MOE / "index.json") as document:
        document["history"] = [f"reruns/{path.name}" for path in index.parent.glob("reruns/*")]
    regenerate_checksums(promoted)
    assert links_of(promoted, "--history")["index"]["status"] == "broken"


def test_an_index_with_a_false_digest_is_found_with_the_history(experts_archive):
    with edited(experts_archive / "boards" / MOE / "RESULT.json") as result:
        result["ast_digest"] = "0" * 64
    with edited(experts_archive / "results" / MOE / "index.json") as index:
        index["programs"][result["submission_sha256"]] = "0" * 64
    regenerate_checksums(experts_archive)
    assert links_of(experts_archive, "--history")["index"]["status"] == "broken"


def test_renew_accepts_new_comments_in_the_shown_solution(experts_archive):
    with (experts_archive / "boards" / MOE / "submission.py").open("a") as shown:
        shown.write("# A comment.\n")
    assert kernelproof("renew", experts_archive, "--json").json()["accepted"] == [f"boards/{MOE}/submission.py"]
    assert kernelproof("verify", experts_archive, "--strict").status == 0


def change_the_team(archive):
    with edited(archive / "boards" / MOE / "RESULT.json") as result:
        result["team"] = "somebody else"


@pytest.mark.parametrize(
    "change",
    [
        change_the_team,
        lambda archive: last_rerun(archive).unlink(),
        lambda archive: last_rerun(archive).with_suffix(".answer.txt").write_text("It does not stand."),
        lambda archive: (archive / "boards" / MOE / "submission.py").write_text(f"# okc: problem={MOE}\nX = 1\n"),
    ],
    ids=["a result", "a deleted rerun", "a planted answer", "another program"],
)
def test_renew_blesses_no_change_to_evidence(experts_archive, change):
    change(experts_archive)
    before = snapshot(experts_archive)
    assert kernelproof("renew", experts_archive).status == 1
    assert snapshot(experts_archive) == before


def test_publishing_again_keeps_the_note_and_the_shown_comments(experts_archive, tmp_path):
    run, shown = judge_output(tmp_path), experts_archive / "boards" / MOE / "submission.py"
    kernelproof("publish", run, "--archive", experts_archive, "--baseline-note", "A slow host.")
    shown.write_bytes(commented := shown.read_bytes() + b"# For readers.\n")
    kernelproof("renew", experts_archive)
    slow_down(run, "runs_ns", 1.01)
    assert kernelproof("publish", run, "--archive", experts_archive, "--json").json()["baseline_note"] == "A slow host."
    assert shown.read_bytes() == commented


def test_comments_on_a_program_that_is_replaced_are_kept_with_the_history(experts_archive, tmp_path):
    shown = experts_archive / "boards" / MOE / "submission.py"
    shown.write_bytes(commented := shown.read_bytes() + b"# For readers.\n")
    kernelproof("renew", experts_archive)
    with_ending(run := judge_output(tmp_path), b"NEW = 1\n")
    kernelproof("publish", run, "--archive", experts_archive)
    assert commented in [
        gzip.decompress(path.read_bytes()) for path in history(experts_archive) if path.suffix == ".gz"
    ]
