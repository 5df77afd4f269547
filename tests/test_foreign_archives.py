import hashlib
import json
import os
import shutil
import time

import pytest

from support.archives import MOE, edited, kernelproof


def source(board):
    return f"# okc: problem={board}\nraise SystemExit('never run')\nx = 1\n".encode()


def write_entry(folder):
    """A cleaned-up submission and its record. Returns the judged file's hash."""
    digest = hashlib.sha256(source(folder.name)).hexdigest()
    record = {"problem": folder.name, "team": "t", "gpu": "H200", "status": "done", "passed": True, "speedup": 2.0}
    record |= {"speedup_ci95": [1.9, 2.1], "score_us": 6724.25, "baseline_us": 13448.5, "submission_sha256": digest}
    record |= {"submitted_at": "2026-10-25T04:13:11Z", "finished_at": "2026-10-25T04:16:29Z"}
    folder.mkdir(parents=True)
    (folder / "RESULT.json").write_text(json.dumps(record))
    (folder / "submission.py").write_bytes(source(folder.name) + b"# tidied\n")
    return digest


@pytest.fixture(params=["", "boards/"])
def entry(request, tmp_path):
    folder = tmp_path / "theirs" / f"{request.param}{MOE}"
    (tmp_path / "theirs" / "SHA256SUMS").parent.mkdir()
    (tmp_path / "theirs" / "SHA256SUMS").write_text(f"{write_entry(folder)}  {request.param}{MOE}/submission.py\n")
    (tmp_path / "judged").mkdir()
    (tmp_path / "judged" / f"{MOE}.py").write_bytes(source(MOE))
    return folder


def statuses(root, *options):
    return {link["link"]: link["status"] for link in kernelproof("verify", root, "--json", *options).json()["links"]}


def test_no_evidence_is_never_shown_as_verified(entry, tmp_path):
    outcome = kernelproof("verify", tmp_path / "theirs")
    assert outcome.status == 0 and "INCOMPLETE" in outcome.out and "CONSISTENT" not in outcome.out
    checked = [link for link, status in statuses(tmp_path / "theirs").items() if status != "no evidence"]
    assert checked == ["arithmetic", "floor"]
    strict = kernelproof("verify", tmp_path / "theirs", "--strict", "--json")
    assert strict.status == 1 and not strict.json()["verified"]


def test_the_judged_originals_let_equivalence_be_checked(entry, tmp_path):
    def links():
        found = statuses(tmp_path / "theirs", "--judged", tmp_path / "judged")
        return found["judged bytes"], found["equivalence"]

    assert links() == ("holds", "holds")
    (entry / "submission.py").write_bytes(source(MOE).replace(b"x = 1", b"x = 2"))
    assert links() == ("holds", "broken")
    shutil.copy(entry / "submission.py", tmp_path / "judged" / f"{MOE}.py")
    assert links() == ("broken", "no evidence")


@pytest.mark.parametrize(
    "change",
    [{"speedup": 2.01}, {"speedup_ci95": [2.1, 2.2]}, {"passed": False}, {"score_us": 500, "baseline_us": 1000}],
)
def test_the_records_arithmetic_is_checked(entry, tmp_path, change):
    with edited(entry / "RESULT.json") as record:
        record |= change
    assert statuses(tmp_path / "theirs")["arithmetic"] == "broken"


def test_a_checksum_of_neither_file_is_broken(entry, tmp_path):
    sums = tmp_path / "theirs" / "SHA256SUMS"
    sums.write_text("0" * 64 + sums.read_text()[64:])
    assert statuses(tmp_path / "theirs")["checksums"] == "broken"


def test_no_name_or_link_leads_outside(entry, tmp_path):
    root = tmp_path / "theirs"
    (root / "SHA256SUMS").write_text(f"{'0' * 64}  ../judged/{MOE}.py\n")
    kernelproof("verify", root).assert_one_line(2, "leads outside")
    (root / "SHA256SUMS").unlink()
    (entry / "submission.py").unlink()
    (entry / "submission.py").symlink_to(tmp_path / "judged" / f"{MOE}.py")
    kernelproof("verify", root).assert_one_line(2, "leads outside")
    (entry / "submission.py").unlink()
    os.mkfifo(entry / "submission.py")
    kernelproof("verify", root).assert_one_line(2, "not a plain file")


def test_a_real_teams_records_agree_with_themselves_and_prove_no_more(outside_data):
    report = kernelproof("verify", outside_data / "published_archive", "--json").json()
    assert report["holds"] and not report["verified"]
    assert [link["link"] for link in report["links"] if link["status"] == "holds"] == ["arithmetic", "floor"] * 4


def test_a_thousand_entries_are_audited_in_seconds(tmp_path):
    lines = [f"{write_entry(tmp_path / f'board_{i}')}  board_{i}/submission.py\n" for i in range(1000)]
    (tmp_path / "SHA256SUMS").write_text("".join(lines))
    start = time.monotonic()
    assert len(kernelproof("verify", tmp_path, "--json").json()["links"]) == 5001
    assert time.monotonic() - start < 30


def test_a_record_that_lies_alone_is_found(outside_data, tmp_path):
    (tmp_path / "RESULT.json").write_bytes(
        (outside_data / "published_archive" / "muse_bf16_proj" / "RESULT.json").read_bytes()
    )
    links = kernelproof("verify", tmp_path, "--json").json()["links"]
    assert {"board": "muse_bf16_proj", "link": "arithmetic", "status": "holds"}.items() <= links[3].items()


def test_a_fault_in_a_jobs_samples_names_the_file_that_has_them(entry, tmp_path):
    record = json.loads((entry / "RESULT.json").read_text()) | {"official_job": "0123abcd"}
    (entry / "RESULT.json").write_text(json.dumps(record))
    cases = [{"case": {"load": "decode 1", "weight": 1}, "runs_ns": [5, 5], "baseline_runs_ns": [10, 10]}]
    (tmp_path / "theirs" / "job.json").write_text(json.dumps(record | {"benchmarks": cases}))
    links = kernelproof("verify", tmp_path / "theirs", "--json").json()["links"]
    (detail,) = (link["detail"] for link in links if link["link"] == "score")
    assert "job.json: benchmarks.0" in detail and "required" in detail
