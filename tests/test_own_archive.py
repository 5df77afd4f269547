"""A team's own archive: starting it, handing reruns back to it, merging them, and losing none of its evidence."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kernelproof.cli import runs
from kernelproof.records.run import Run
from support.archives import (
    MOE,
    REPOSITORY,
    cpu_run,
    edited,
    judge_output,
    kernelproof,
    links_of,
    regenerate_checksums,
    renew_pages,
    slow_down,
    snapshot,
    with_ending,
)
from support.signing import allowed_signers, needs_ssh, new_key

pytestmark = [needs_ssh, pytest.mark.skipif(not shutil.which("git"), reason="needs git")]
TEAM, ENTRY = "Acme Labs", "small_ops/entries/cpu/acme-labs-042fe135"
NO_GIT_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}


def git(root, *arguments):
    command = ["git", "-C", root, "-c", "user.name=A", "-c", "user.email=a@example.org", *arguments]
    return subprocess.run(command, env=os.environ | NO_GIT_SETTINGS, check=True, capture_output=True, text=True).stdout


def commit(root):
    git(root, "init", "--quiet")
    git(root, "add", "--all")
    git(root, "commit", "--quiet", "--message", "More")
    return git(root, "rev-parse", "HEAD").strip()


def succeeds(*arguments):
    outcome = kernelproof(*arguments)
    assert outcome.status == 0, outcome
    return outcome


def sha256sum_accepts(root):
    return subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=root).returncode == 0


def rerun(folder, seed, factor=None):
    slow_down(path := cpu_run(folder, name=f"rerun{seed}.json", seed=seed), "runs_ns", factor or 1 + seed / 1000)
    return path


def handed_back(root, key, *records):
    return key.parent / succeeds(
        "attest", *records, "--archive", root, "--key", key, "--out", key.parent, "--json"
    ).json().get("handback")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """An archive of one entry in git, and beside it two verifiers' keys and files."""
    folder = tmp_path_factory.mktemp("own")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPROOF_LEDGER", str(folder / "ledger.jsonl"))
        succeeds("init", root := folder / "acme", "--team", TEAM)
        succeeds("publish", cpu_run(folder), "--archive", root)
    commit(root)
    for seed, name in enumerate(("ann", "bob"), 1):
        handed_back(root, new_key(folder, name), rerun(folder, seed)).rename(folder / f"{name}.json")
    return folder


@pytest.fixture
def acme(started, tmp_path):
    return shutil.copytree(started / "acme", tmp_path / "acme")


@pytest.fixture
def vouched(acme, started):
    succeeds("publish", started / "ann.json", "--archive", acme)
    commit(acme)
    return acme


def test_a_new_archive_verifies_as_empty(tmp_path):
    succeeds("init", root := tmp_path / "new" / "acme", "--team", TEAM)
    assert succeeds("verify", root, "--strict").out.splitlines()[-1].startswith("EMPTY: ")
    assert sha256sum_accepts(root)
    assert (root / "README.md").read_text().startswith("# Acme Labs\n")
    succeeds("renew", root)
    succeeds("report", root, "--out", tmp_path / "page.html")


def test_an_archive_that_has_lost_its_entries_is_not_empty_but_broken(acme):
    for folder in ("boards", "results"):
        shutil.rmtree(acme / folder)
    assert kernelproof("verify", acme).out.splitlines()[-1].startswith("BROKEN: ")


def test_init_keeps_what_the_folder_has_and_a_second_one_changes_nothing(tmp_path):
    for name in ("README.md", ".gitattributes", "kernel.py"):
        (tmp_path / name).write_text("# Mine\n")
    succeeds("init", tmp_path, "--team", TEAM)
    assert all((tmp_path / name).read_text().startswith("# Mine\n") for name in ("README.md", ".gitattributes"))
    assert "kernelproof verify" in (tmp_path / "README.md").read_text()
    assert succeeds("init", tmp_path, "--team", TEAM, "--json").json()["written"] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--team", " "], "blank"), (["--team", "Others"], TEAM), (["--team", TEAM, "--source", "${{ x }}"], "--source")],
)
def test_init_refuses_bad_input_and_writes_nothing(acme, options, cause):
    before = snapshot(acme)
    kernelproof("init", acme, *options).assert_one_line(2, cause)
    assert snapshot(acme) == before


def test_init_leaves_a_folder_with_results_of_another_kind_alone(empty):
    (empty / "results" / "plots").mkdir(parents=True)
    kernelproof("init", empty, "--team", TEAM).assert_one_line(2, "results/plots")
    assert [path.name for path in empty.iterdir()] == ["results"]


def test_init_leaves_somebody_elses_checksums_alone(empty):
    (empty / "SHA256SUMS").write_text(listed := f"{'0' * 64}  weights.bin\n")
    kernelproof("init", empty, "--team", TEAM).assert_one_line(2, "SHA256SUMS")
    assert (empty / "SHA256SUMS").read_text() == listed


def test_in_a_new_archive_verify_does_not_turn_to_the_installed_one(empty, monkeypatch):
    monkeypatch.chdir(empty)
    succeeds("init", ".", "--team", TEAM)
    assert succeeds("verify").out.startswith("Archive: ./ (no entries)")


def test_since_never_turns_to_the_installed_archive(empty, monkeypatch):
    monkeypatch.chdir(empty)
    kernelproof("verify", "--since", "HEAD").assert_one_line(2, "not an archive")


def test_a_teams_name_stays_text_in_its_readme(empty):
    succeeds("init", empty, "--team", "[a](b)\n<i>")
    assert (empty / "README.md").read_text().startswith("# &#91;a&#93;(b) &#60;i&#62;\n")


def test_a_publication_is_credited_to_the_archives_team_and_json_keeps_the_folder(acme):
    (entry,) = succeeds("verify", acme, "--json").json()["boards"]
    assert (entry["team"], entry["entry"]) == (TEAM, "cpu/acme-labs-042fe135")


def test_a_team_is_shown_by_its_name(acme, started, tmp_path):
    shown = [
        succeeds("verify", acme).out,
        succeeds("publish", "--rerun", started / "rerun1.json", "--archive", acme).out,
        succeeds("publish", started / "run.json", "--archive", acme).out,
        (acme / "boards" / ENTRY / "README.md").read_text(),
    ]
    succeeds("publish", started / "run.json", "--archive", acme, "--team", "others")
    shown.append(succeeds("verify", acme, "--verbose").out)
    assert [text for text in shown if TEAM not in text or "acme-labs" in text] == []
    succeeds("report", acme, "--out", page := tmp_path / "page.html")
    assert "(cpu/acme-labs" not in page.read_text()


def test_verify_ends_in_one_file_with_which_the_owner_makes_the_entry_replicated(acme, started, tmp_path, monkeypatch):
    record = started / "rerun1.json"
    monkeypatch.setattr(runs, "run_and_show", lambda *_: (Run.model_validate_json(record.read_text()), record))
    before, signers = snapshot(acme), allowed_signers(started, "ann")
    found = succeeds("verify", acme, "--rerun", "--key", started / "ann", "--out", tmp_path / "out", "--json").json()
    assert snapshot(acme) == before
    assert "signed by ann" in succeeds("publish", found["handback"], "--archive", acme, "--signers", signers).out
    assert succeeds("verify", acme, "--signers", signers, "--json").json()["boards"][0]["status"] == "replicated"


def test_a_key_that_cannot_sign_is_refused_before_any_rerun(acme, started, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "run_and_show", None)
    outcome = kernelproof("verify", acme, "--rerun", "--key", started / "run.json", "--out", tmp_path / "out")
    outcome.assert_one_line(2, "cannot sign")


def test_a_file_from_which_a_rerun_was_taken_is_refused_and_whole_it_disputes(acme, started, tmp_path):
    file = handed_back(acme, new_key(tmp_path, "cy"), started / "rerun1.json", rerun(tmp_path, 3, factor=2))
    with edited(shortened := shutil.copy(file, tmp_path / "short.json")) as document:
        document["reruns"].pop()
    before = snapshot(acme)
    kernelproof("publish", shortened, "--archive", acme).assert_one_line(1, "changed after it was signed")
    assert snapshot(acme) == before
    assert f"DISPUTED: small_ops (cpu/{TEAM})" in succeeds("publish", file, "--archive", acme).out


def test_a_file_from_somebody_who_is_not_on_the_list_is_refused(acme, started):
    outcome = kernelproof(
        "publish", started / "bob.json", "--archive", acme, "--signers", allowed_signers(started, "ann")
    )
    fingerprint = subprocess.check_output(["ssh-keygen", "-l", "-f", started / "bob.pub"], text=True).split()[1]
    outcome.assert_one_line(1, fingerprint, "not in")


def test_a_rerun_that_cannot_be_stored_does_not_cost_the_others(acme, started, tmp_path):
    file = handed_back(acme, new_key(tmp_path, "cy"), started / "rerun1.json", started / "rerun2.json")
    succeeds("publish", started / "rerun1.json", "--archive", acme)
    outcome = kernelproof("publish", file, "--archive", acme, "--json")
    assert (outcome.status, len(outcome.json()["reruns"]), len(outcome.json()["refused"])) == (1, 1, 1)


def merged(root, *sides):
    """Each side is a `publish` on a branch of its own. Git's exit status is checked, so there was no conflict."""
    base = git(root, "rev-parse", "HEAD").strip()
    for number, arguments in enumerate(sides):
        git(root, "checkout", "--quiet", "-b", f"side{number}", base)
        succeeds("publish", *arguments, "--archive", root)
        commit(root)
    git(root, "merge", "--no-edit", "side0")
    return base


def test_two_verifiers_branches_merge_and_renew_counts_both(acme, started):
    base = merged(acme, [started / "ann.json"], [started / "bob.json"])
    assert sha256sum_accepts(acme)
    succeeds("renew", acme)
    shown = succeeds("verify", acme, "--strict", "--since", base, "--signers", allowed_signers(started, "ann", "bob"))
    assert "2, signed by ann, bob" in shown.out
    assert "2, 1 of them signed by ann" in succeeds("verify", acme, "--signers", allowed_signers(started, "ann")).out
    assert (acme / "README.md").read_text().count("| 2 | verified |") == 1


def test_a_rerun_merges_with_a_republication(acme, started):
    base = merged(acme, [started / "ann.json"], [started / "rerun2.json"])
    succeeds("renew", acme)
    succeeds("verify", acme, "--strict", "--since", base)
    assert sha256sum_accepts(acme)


def test_an_index_that_both_sides_changed_is_worked_out_anew(acme, started):
    merged(acme, [started / "rerun1.json", "--team", "others"], [started / "rerun2.json", "--team", "more"])
    git(acme, "branch", "--move", "side0", "first")
    git(acme, "branch", "--move", "side1", "second")
    base = merged(acme, [started / "rerun2.json", "--team", "others"], [started / "rerun1.json", "--team", "more"])
    succeeds("renew", acme)
    succeeds("verify", acme, "--strict", "--since", base)
    assert len(json.loads((acme / "results/small_ops/index.json").read_text())["history"]) == 2


def test_renew_mends_conflict_marks_where_git_was_not_told_to_keep_both_sides(acme, started):
    (acme / ".gitattributes").unlink()
    commit(acme)
    with pytest.raises(subprocess.CalledProcessError):
        merged(acme, [started / "ann.json"], [started / "bob.json"])
    kernelproof("verify", acme).assert_one_line(2, "kernelproof renew")
    succeeds("renew", acme)
    assert sha256sum_accepts(acme)


@pytest.mark.parametrize("name", [f"{ENTRY}/attestations/*.sig", "small_ops/index.json"])
def test_renew_blesses_nothing_that_was_changed_in_a_merge(acme, started, name):
    merged(acme, [started / "ann.json"], [started / "bob.json"])
    with min(acme.glob(f"results/{name}")).open("a") as file:
        file.write("\n")
    before = snapshot(acme)
    kernelproof("renew", acme).assert_one_line(1, "does not match its checksum")
    assert snapshot(acme) == before


def delete_the_reruns(root):
    for kind in ("reruns", "attestations"):
        shutil.rmtree(root / "results" / ENTRY / kind)


def change_a_signature(root):
    min(root.glob(f"results/{ENTRY}/attestations/*.sig")).write_text("Another")


def delete_everything(root):
    for folder in ("boards", "results"):
        shutil.rmtree(root / folder)


@pytest.mark.parametrize(
    ("loss", "word"), [(delete_the_reruns, "removed"), (change_a_signature, "changed"), (delete_everything, "removed")]
)
def test_since_finds_a_loss_that_the_audit_alone_cannot(vouched, loss, word):
    loss(vouched)
    renew_pages(vouched)
    succeeds("verify", vouched, "--strict")
    outcome = kernelproof("verify", vouched, "--since", "HEAD")
    assert (outcome.status, f"was {word} after" in outcome.out) == (1, True)


def test_a_migration_and_a_republication_are_no_loss_until_the_earlier_run_is_deleted(promoted, tmp_path):
    commit(promoted.parent)  # so the archive is a folder within its repository
    with_ending(run := judge_output(tmp_path), b"NEW = 1\n")
    succeeds("publish", run, "--archive", promoted)
    assert links_of(promoted, "--since", "HEAD")["since"]["status"] == "holds"
    min(promoted.glob(f"results/{MOE}/earlier/*.json")).unlink()
    regenerate_checksums(promoted)
    assert f"results/{MOE}/run.json was changed" in links_of(promoted, "--since", "HEAD")["since"]["detail"]


@pytest.mark.parametrize("ref", ["nowhere", "", "--all"])
def test_since_refuses_what_is_no_commit(acme, ref):
    kernelproof("verify", acme, f"--since={ref}").assert_one_line(2, "no such commit")


def last_step(workflow):
    lines = workflow.read_text().partition("run: |\n")[2].partition("        shell:")[0]
    return lines.replace(".venv/bin/", "").replace("kernelproof verify", f"{sys.executable} -m kernelproof verify")


def test_the_workflow_fails_a_push_that_deletes_evidence(vouched, tmp_path):
    before = git(vouched, "rev-parse", "HEAD").strip()
    delete_the_reruns(vouched)
    renew_pages(vouched)
    commit(vouched)
    git(tmp_path, "clone", "--depth=1", vouched.as_uri(), "checkout")
    script = last_step(vouched / ".github/workflows/kernelproof.yml")
    assert script == last_step(REPOSITORY / ".github/workflows/audit.yml")
    environment = os.environ | NO_GIT_SETTINGS | {"BEFORE": before}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path / "checkout", env=environment, capture_output=True)
    assert (done.returncode, b"was removed after" in done.stdout) == (1, True)
