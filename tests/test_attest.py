"""Signed statements about runs, and the statuses that follow from the evidence."""

import gzip
import hashlib
import json
import subprocess
from pathlib import Path

import pytest

from support.archives import MOE, edited, judge_output, kernelproof, last_rerun, regenerate_checksums, snapshot
from support.signing import allowed_signers, needs_ssh, new_key

pytestmark = needs_ssh


@pytest.fixture
def archive(promoted):
    return promoted


def published_run(archive):
    return archive / "results" / MOE / "run.json"


def attest(archive, run, key):
    outcome = kernelproof("attest", run, "--archive", archive, "--key", key, "--json")
    assert outcome.status == 0, outcome
    return Path(outcome.json()["statement"]), Path(outcome.json()["signature"])


def moe_audit(archive, *options):
    """The status of the board's signatures, and the statuses that it has earned."""
    found = kernelproof("verify", archive, "--json", *options).json()
    signatures = [link["status"] for link in found["links"] if (link["board"], link["link"]) == (MOE, "signatures")]
    return *signatures, next(board["earned"] for board in found["boards"] if board["name"] == MOE)


def replace_rerun(archive, folder, change):
    stored, path = last_rerun(archive), folder / "rerun.json"
    stored.rename(path)
    regenerate_checksums(archive)
    with edited(path) as run:
        change(run)
    assert kernelproof("publish", "--rerun", path, "--archive", archive).status == 0


def test_the_statement_names_the_real_files_and_openssh_alone_can_check_it(archive, tmp_path):
    rerun = last_rerun(archive)
    statement, signature = attest(archive, rerun, new_key(tmp_path, "visitor"))
    command = ["ssh-keygen", "-Y", "verify", "-f", allowed_signers(tmp_path, "visitor"), "-I", "visitor"]
    subprocess.run([*command, "-n", "kernelproof", "-s", signature], input=statement.read_bytes(), check=True)
    document, judged = json.loads(statement.read_text()), (rerun.parents[1] / "judged.py.gz").read_bytes()
    assert list(document) == ["_type", "subject", "predicateType", "predicate"]
    digests = [hashlib.sha256(content).hexdigest() for content in (gzip.decompress(judged), rerun.read_bytes())]
    assert [subject["digest"]["sha256"] for subject in document["subject"]] == digests
    assert document["predicate"]["speedup"] == json.loads(rerun.read_text())["summary"]["speedup"]
    assert kernelproof("verify", archive, "--strict").status == 0


def test_a_rerun_signed_by_a_listed_outsider_replicates_and_only_with_that_list(archive, tmp_path):
    attest(archive, last_rerun(archive), new_key(tmp_path, "visitor"))
    new_key(tmp_path, "other")
    assert moe_audit(archive) == (["candidate", "verified", "promoted"],)
    assert moe_audit(archive, "--signers", allowed_signers(tmp_path, "other")) == (
        "no evidence",
        ["candidate", "verified", "promoted"],
    )
    signers = allowed_signers(tmp_path, "other", "visitor")
    assert moe_audit(archive, "--signers", signers) == ("holds", ["candidate", "verified", "promoted", "replicated"])


@pytest.mark.parametrize(("name", "signs_the_published_run"), [("author", True), ("kernelproof", False)])
def test_the_authors_own_signature_does_not_replicate(archive, tmp_path, name, signs_the_published_run):
    key = new_key(tmp_path, name)
    for run in [last_rerun(archive)] + [published_run(archive)] * signs_the_published_run:
        attest(archive, run, key)
    assert moe_audit(archive, "--signers", allowed_signers(tmp_path, name)) == (
        "holds",
        ["candidate", "verified", "promoted"],
    )


def test_a_key_that_is_listed_only_for_git_does_not_count(archive, tmp_path):
    attest(archive, last_rerun(archive), new_key(tmp_path, "visitor"))
    signers = allowed_signers(tmp_path, "visitor")
    signers.write_text(signers.read_text().replace("visitor ", 'visitor namespaces="git" '))
    assert moe_audit(archive, "--signers", signers)[0] == "no evidence"


@pytest.mark.parametrize("forgery", ["statement", "signature", "no signature", "run"])
def test_a_signature_that_no_longer_fits_is_broken_even_with_new_checksums(archive, tmp_path, forgery):
    statement, signature = attest(archive, last_rerun(archive), new_key(tmp_path, "visitor"))
    if forgery == "statement":
        statement.write_text(statement.read_text() + " ")
    elif forgery == "signature":
        signature.write_text("signed")
    elif forgery == "no signature":
        signature.unlink()
    else:
        replace_rerun(archive, tmp_path, lambda run: run["benchmarks"][0]["checks"][0].update(error=0.0))
    regenerate_checksums(archive)
    assert moe_audit(archive, "--signers", allowed_signers(tmp_path, "visitor")) == ("broken", [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_signers_list_and_a_signature_saved_on_windows_are_read(archive, tmp_path, encoding):
    _, signature = attest(archive, last_rerun(archive), new_key(tmp_path, "visitor"))
    signature.write_text(signature.read_text().replace("\n", " \r\n"), encoding=encoding)
    signers = allowed_signers(tmp_path, "visitor")
    signers.write_text(f"# people I know\n\n{signers.read_text()}", encoding=encoding, newline="\r\n")
    assert moe_audit(archive, "--signers", signers)[0] == "holds"


def test_wrong_keys_lists_and_runs_are_refused_and_change_nothing(archive, tmp_path):
    key, rerun, before = new_key(tmp_path, "visitor"), last_rerun(archive), snapshot(archive)
    sign = ["attest", "--archive", archive, "--key"]
    kernelproof(*sign, tmp_path / "lost", rerun).assert_one_line(2, "lost", "No such file")
    kernelproof(*sign, archive / "README.md", rerun).assert_one_line(2, "README.md", "cannot sign")
    with edited(unstored := judge_output(tmp_path, root=archive)) as run:
        run["finished_at"] = "2030-01-01T00:00:00Z"
    kernelproof(*sign, key, unstored).assert_one_line(1, "publish --rerun")
    for not_a_list in (key, key.with_suffix(".pub")):
        kernelproof("verify", archive, "--signers", not_a_list).assert_one_line(2, "line 1", "principal")
    assert snapshot(archive) == before
    inside = allowed_signers(tmp_path, "visitor").rename(archive / "signers")
    kernelproof("verify", archive, "--signers", inside).assert_one_line(2, "proves nothing")


def test_publishing_another_run_keeps_the_signatures_of_the_run_that_it_replaces(archive, tmp_path):
    key = new_key(tmp_path, "visitor")
    replaced, kept = attest(archive, published_run(archive), key), attest(archive, last_rerun(archive), key)
    with edited(newer := judge_output(tmp_path, root=archive)) as run:
        run["finished_at"] = "2030-01-01T00:00:00Z"
    assert kernelproof("publish", newer, "--archive", archive).status == 0
    assert [path.exists() for path in replaced + kept] == [True] * 4
    assert moe_audit(archive, "--signers", allowed_signers(tmp_path, "visitor"))[0] == "holds"


def test_without_a_rerun_on_fresh_inputs_a_board_is_only_a_candidate(archive, tmp_path):
    seed = json.loads(published_run(archive).read_text())["seed"]
    replace_rerun(archive, tmp_path, lambda run: run.update(seed=seed))
    assert moe_audit(archive) == (["candidate"],)
    last_rerun(archive).unlink()
    assert moe_audit(archive) == ([],)  # the checksums are broken
    regenerate_checksums(archive)
    assert moe_audit(archive) == (["candidate"],)


@pytest.mark.parametrize(
    ("gpu", "hour", "is_scaled"),
    [("second", "00", True), ("first", "00", False), ("second", "05", False), (None, "00", False)],
)
def test_scaled_needs_agreeing_runs_on_two_gpus_at_the_same_time(archive, tmp_path, gpu, hour, is_scaled):
    def on(gpu, hour):
        def change(run):
            run["machine"]["gpu_uuid"] = gpu
            run.update(submitted_at=f"2030-01-01T{hour}:00:00Z", finished_at=f"2030-01-01T{hour}:01:00Z")

        return change

    with edited(first := judge_output(tmp_path, root=archive)) as run:
        on("first", "00")(run)
    kernelproof("publish", first, "--archive", archive)
    replace_rerun(archive, tmp_path, on(gpu, hour))
    assert moe_audit(archive) == (["candidate", "verified", "promoted"] + ["scaled"] * is_scaled,)
