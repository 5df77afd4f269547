"""Small repositories in the layouts that the challenge's teams used."""

import hashlib
import json
import os
import shutil
import subprocess

import pytest

from kernelproof.archive.foreign import git_history, search
from kernelproof.plugin.registry import find_board
from support.archives import MOE, edited, kernelproof

PREFILL = "muse_prefill_layer"
MOE_TOTAL_US = 13448.5
OVERHEAD_NS = 4000


def source(board=MOE, body="x = 1"):
    return f"# okc: problem={board}\nraise SystemExit('never run')\n{body}\n"


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def figures(speedup):
    return {"speedup": speedup, "speedup_ci": [speedup * 0.98, speedup * 1.02], "score_us": MOE_TOTAL_US / speedup}


def cases(speedup):
    """Every sample of the baseline takes a millisecond, so each case's speedup and the score are `speedup`."""
    samples = {"baseline_runs_ns": [1e6 + OVERHEAD_NS] * 4, "runs_ns": [1e6 / speedup + OVERHEAD_NS] * 4}
    overhead = {"replay_overhead": {"overhead_ns": OVERHEAD_NS}}
    return [{"case": case.identity | {"seed": 7}, **samples, **overhead} for case in find_board(MOE).scored]


def profile(speedup=2.0, job="00000000000000aa"):
    summary = figures(speedup) | {"passed": True}
    return {"job_id": job, "problem": MOE, "benchmarks": cases(speedup), "summary": summary}


def job_record(speedup=2.0):
    records = [{"event": "test", "status": "pass"}, *cases(speedup)]
    result = figures(speedup) | {"passed": True, "baseline_us": MOE_TOTAL_US, "records": records}
    return {"id": "00000000000000bb", "board": MOE, "team": "Acme", "content_hash": "0" * 64, "result": result}


def copied_runs(speedup=2.0):
    shapes = [case | case.pop("replay_overhead") for case in cases(speedup)]
    return {"runs": [{"job_id": "00000000000000cc", "shapes": shapes, "official": figures(speedup)}]}


def printed(speedup=2.0, job="00000000000000aa", passed="true"):
    return (
        f"okc run {job} on {MOE}\nsubmission  a/b.py\npassed      {passed}\nspeedup     {speedup}\n"
        f"speedup_ci  [{speedup * 0.98} {speedup * 1.02}]\nscore_us    {MOE_TOTAL_US / speedup}\n"
    )


def declared(speedup=2.0):
    record = {"problem": MOE, "team": "t", "gpu": "H200", "status": "done", "passed": True, "speedup": speedup}
    record |= {"speedup_ci95": figures(speedup)["speedup_ci"], "score_us": MOE_TOTAL_US / speedup}
    record |= {"baseline_us": MOE_TOTAL_US, "submission_sha256": digest(source()), "official_job": "00000000000000aa"}
    return record | {"submitted_at": "2026-10-25T04:13:11Z", "finished_at": "2026-10-25T04:16:29Z"}


def links(root):
    return {link["link"]: link for link in kernelproof("verify", root, "--json").json()["links"]}


def broken(root):
    return [name for name, link in links(root).items() if link["status"] == "broken"]


def row(root, board=MOE):
    return " ".join(
        next(line for line in kernelproof("verify", root).out.splitlines() if line.startswith(board)).split()
    )


@pytest.fixture
def repository(tmp_path):
    (root := tmp_path / "theirs").mkdir()
    return root


@pytest.mark.parametrize("form", [profile, job_record, copied_runs])
def test_a_job_is_found_by_its_content_and_rescored(repository, form):
    write(repository / "a" / "b" / "evidence" / "anything.json", form(2.5))
    assert row(repository).startswith(f"{MOE} 2.50x SGLang 2.50x")
    assert [links(repository)[name]["status"] for name in ("arithmetic", "floor", "cases", "score")] == ["holds"] * 4


def test_the_best_job_that_passed_is_the_claim_and_copies_of_a_job_count_once(repository):
    write(repository / "01" / "judge.txt", printed(1.5, "00000001") + "\n" + printed(9.0, "00000002", "false"))
    write(repository / "02" / "judge.txt", printed(2.0))
    write(repository / "02" / "judge.json", profile(2.0))
    assert row(repository).startswith(f"{MOE} 2.00x SGLang 2.00x")
    assert row(repository).endswith(" 2, from 1.50x to 2.00x")


def test_a_declared_result_is_held_to_the_samples_of_its_job(repository):
    write(repository / "deep" / "down" / "here" / "RESULT.json", declared(2.5))
    write(repository / "profiles" / "one.json", profile(2.0))
    assert broken(repository) == ["score"]


def test_a_further_job_that_contradicts_its_samples_is_broken(repository):
    write(repository / "best.json", profile(2.0))
    write(repository / "other.json", profile(1.5, "00000001") | {"benchmarks": cases(1.2)})
    assert broken(repository) == ["other jobs"]


def test_rounded_figures_are_not_called_wrong(repository):
    summary = {"speedup": 2.35, "speedup_ci": [2.3, 2.4], "score_us": 5733.3}
    write(repository / "run.json", profile(2.34567) | {"summary": summary})
    assert broken(repository) == []


@pytest.mark.parametrize(("name", "form"), [("RESULT.json", declared), ("judge.txt", printed), ("a.json", profile)])
def test_a_consistent_50x_is_beyond_the_floor(repository, name, form):
    write(repository / name, form(50.0))
    outcome = kernelproof("verify", repository)
    assert outcome.status == 1 and "50.00x is beyond the board's floor" in outcome.out


def test_one_case_below_its_floor_is_broken(repository):
    run = profile()
    run["benchmarks"][-1] |= {"baseline_runs_ns": [OVERHEAD_NS + 200] * 4, "runs_ns": [OVERHEAD_NS + 100] * 4}
    write(repository / "run.json", run)
    assert broken(repository) == ["cases"]


@pytest.mark.parametrize("change", [list.pop, lambda timed: timed[-1]["case"].update(bs=1)])
def test_a_run_of_other_cases_is_broken(repository, change):
    change((run := profile())["benchmarks"])
    write(repository / "run.json", run)
    assert broken(repository) == ["cases"]


def test_an_unknown_board_is_listed_as_such_and_still_rescored(repository):
    runs = copied_runs()
    runs["runs"][0]["official"]["score_us"] = 200_000
    write(repository / "tests" / "data" / "runs.json", runs)
    write(repository / "submission" / "submission.py", source(PREFILL))
    assert row(repository, PREFILL) == f"{PREFILL} 2.00x its baseline 2.00x unknown board 1"
    assert links(repository)["board"]["status"] == "no evidence"


def test_submissions_with_no_result_are_listed(repository, tmp_path):
    write(repository / "kernel" / "moe" / "final.py", source())
    write(repository / "kernel" / "prefill" / "final.py", source(PREFILL))
    outcome = kernelproof("verify", repository)
    assert outcome.status == 0 and f"{MOE} has no official result" in outcome.out
    assert f"{PREFILL}, a board that kernelproof does not have" in outcome.out
    assert kernelproof("report", repository, "--out", tmp_path / "page.html").status == 0


def test_each_team_has_an_entry_and_a_leaderboard_has_none(repository):
    write(repository / "a.json", job_record())
    write(repository / "b.json", profile() | {"team": "Other"})
    write(repository / "leaderboard.json", [profile(2.8, "00000009") | {"team": "First", "rank": 1}])
    assert [entry["team"] for entry in kernelproof("verify", repository, "--json").json()["boards"]] == [
        "Acme",
        "Other",
    ]


def test_the_page_has_the_claim_its_record_and_the_nearest_source(repository, tmp_path):
    write(repository / "01" / "build.py", source(body="early = 1"))
    write(repository / "02" / "build.py", source(body="late = 1"))
    write(repository / "02" / "evidence" / "<b>.json", profile())
    kernelproof("report", repository, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Floor allows" in page and "02/evidence/&lt;b&gt;.json" in page
    assert "late = 1" in page and "early = 1" not in page
    assert "nothing shows that it is what was judged" in page


def test_a_whole_chain_does_not_vouch_for_the_judge(repository):
    write(repository / "moe.py", source())
    write(repository / "run.json", profile() | {"source": "moe.py", "sha256": digest(source())})
    write(repository / "SHA256SUMS", f"{digest(source())}  moe.py\n")
    outcome = kernelproof("verify", repository, "--strict")
    assert outcome.status == 0 and "Nothing shows that its records came from the challenge's judge" in outcome.out


def test_a_record_that_cannot_be_read_is_a_gap_and_other_files_are_passed_over(repository):
    write(repository / "run.json", profile())
    write(repository / "settings.json", "{ not json")
    os.mkfifo(repository / "pipe.json")
    assert "search" not in links(repository)
    write(repository / "cut.json", json.dumps(profile())[:-3])
    assert "cut.json: not valid JSON" in links(repository)["search"]["detail"]


@pytest.mark.parametrize("limit", ["MOST_NAMES", "MOST_BYTES_READ", "MOST_RESULTS"])
def test_a_search_that_meets_a_limit_says_so(repository, monkeypatch, limit):
    write(repository / "RESULT.json", declared())
    write(repository / "z" / "run.json", profile())
    monkeypatch.setattr(search, limit, 1)
    assert "stopped at the limit of 1 " in links(repository)["search"]["detail"]


def test_links_and_repositories_within_are_not_searched(repository, tmp_path):
    write(tmp_path / "outside" / "run.json", profile())
    (repository / "folder").symlink_to(tmp_path / "outside")
    (repository / "run.json").symlink_to(tmp_path / "outside" / "run.json")
    write(repository / "vendored" / "run.json", profile())
    (repository / "vendored" / ".git").mkdir()
    kernelproof("verify", repository).assert_one_line(2, "not an archive")


def git(root, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *identity, *arguments], cwd=root, env=environment, check=True, capture_output=True)
    return done.stdout.decode().strip()


@pytest.fixture
def tidied(repository):
    """The judged file was committed, and then moved and cleaned up."""
    git(repository, "init")
    write(repository / "draft 1.py", source())
    git(repository, "add", ".")
    git(repository, "commit", "-m", "judged")
    (repository / "draft 1.py").unlink()
    write(repository / MOE / "submission.py", source() + "# tidied\n")
    write(repository / MOE / "RESULT.json", declared())
    git(repository, "add", ".")
    git(repository, "commit", "-m", "tidied")
    return repository


def test_the_judged_file_is_found_in_the_history(tidied):
    git(tidied, "gc")
    found = links(tidied)
    assert found["judged bytes"]["detail"].startswith(f"draft 1.py in commit {git(tidied, 'rev-parse', 'HEAD~')[:12]}")
    assert found["equivalence"]["status"] == "holds"
    write(tidied / MOE / "submission.py", source(body="x = 2"))
    assert broken(tidied) == ["equivalence"]


def test_a_hash_that_was_never_committed_has_no_evidence(tidied):
    with edited(tidied / MOE / "RESULT.json") as record:
        record["submission_sha256"] = "0" * 64
    assert "now or in the git history" in links(tidied)["judged bytes"]["detail"]


def test_the_repositorys_git_configuration_is_never_read(tidied, tmp_path):
    marker = tmp_path / "ran"
    for key in ("core.fsmonitor", "core.pager", "diff.external", "diff.x.textconv", "filter.x.smudge"):
        git(tidied, "config", key, f"touch {marker}")
    write(tidied / ".gitattributes", "* filter=x diff=x\n")
    assert links(tidied)["judged bytes"]["status"] == "holds" and not marker.exists()
    write(tidied / ".git" / "config", "[any git that read this would stop")
    assert links(tidied)["judged bytes"]["status"] == "holds"


def test_a_shallow_clone_and_borrowed_objects_are_named(tidied, tmp_path):
    git(tmp_path, "clone", "--depth=1", tidied.as_uri(), "shallow")
    git(tmp_path, "clone", "--shared", str(tidied), "shared")
    assert "the clone is shallow" in links(tmp_path / "shallow")["judged bytes"]["detail"]
    assert "borrows objects from outside" in links(tmp_path / "shared")["judged bytes"]["detail"]


@pytest.mark.parametrize(
    ("limit", "words"), [("MOST_COMMITS", "newest 1 commits"), ("MOST_OUTPUT_BYTES", "at a limit")]
)
def test_a_history_beyond_a_limit_is_said_to_be_cut(tidied, monkeypatch, limit, words):
    with edited(tidied / MOE / "RESULT.json") as record:
        record["submission_sha256"] = "0" * 64
    monkeypatch.setattr(git_history, limit, 1)
    assert words in links(tidied)["judged bytes"]["detail"]


def test_without_git_the_audit_goes_on(tidied, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "git is not installed" in links(tidied)["judged bytes"]["detail"]


def test_an_unrelated_project_falls_back_to_the_installed_archive(repository, monkeypatch):
    write(repository / "boards" / "arduino" / "pins.json", {})
    write(repository / "SHA256SUMS", f"{'0' * 64}  release.tar.gz\n")
    write(repository / "bench" / "RESULT.json", {"accuracy": 0.9})
    write(repository / "results" / "first" / "run.json", {"format_version": 1})
    write(repository / "mine.py", source())
    monkeypatch.chdir(repository)
    first_line = kernelproof("verify").out.splitlines()[0]
    assert "kernelproof's own" in first_line and "not the current folder" in first_line


@pytest.mark.parametrize("kept", ["judged.py.gz", "run.json", "RESULT.json", "SHA256SUMS"])
def test_any_trace_of_our_layout_gets_our_audit(experts_archive, kept):
    write(experts_archive / "theirs.json", profile())
    for name in {"judged.py.gz", "run.json", "RESULT.json", "SHA256SUMS"} - {kept}:
        for path in experts_archive.rglob(name):
            path.unlink()
    outcome = kernelproof("verify", experts_archive)
    assert outcome.status != 0 and "teams published" not in outcome.out


def test_a_part_of_our_archive_or_its_parent_is_not_taken_for_a_teams(experts_archive, tmp_path):
    shutil.copytree(experts_archive / "boards", tmp_path / "parent" / "archive" / "boards")
    for folder in (experts_archive / "boards", experts_archive / "boards" / MOE, tmp_path / "parent"):
        kernelproof("verify", folder).assert_one_line(2, "is part of a kernelproof archive")


def test_the_challenges_own_runs_follow_from_their_samples(outside_data, repository):
    shutil.copy(outside_data / "official_runs.json", repository)
    assert row(repository).startswith(f"{MOE} 1.50x SGLang 1.50x")
    assert row(repository, PREFILL).endswith("2.13x unknown board 9, from 2.05x to 2.13x")
    assert broken(repository) == []


def test_a_printed_figure_too_large_to_compute_with_is_no_result(repository):
    write(repository / "judge.txt", printed(2.0).replace("6724.25", "1e308"))
    kernelproof("verify", repository).assert_one_line(2, "not an archive")


@pytest.mark.parametrize("body", ["x = 2", "("])
def test_later_work_that_lies_near_a_record_breaks_nothing(repository, body):
    write(repository / "old" / "first.py", source())
    write(repository / "submission.py", source(body=body))
    write(repository / "profiles" / "run.json", profile() | {"sha256": digest(source())})
    found = links(repository)
    assert (found["judged bytes"]["status"], found["equivalence"]["status"]) == ("holds", "no evidence")
