"""Evidence against a claim counts, and evidence that only looks like support does not."""

import json
import shutil
from types import SimpleNamespace

import pytest

from kernelproof.archive.layout import Entry
from kernelproof.plugin.description import describe
from kernelproof.records.files import content_digest, read_record, to_json
from kernelproof.records.run import Run
from kernelproof.rules.reruns import compare_with_record, contradicts
from kernelproof.rules.validity import case_faults
from kernelproof.solution.packed import embed, extract
from kernelproof.solution.sources import solution_of_folder
from support.archives import (
    MOE,
    REPOSITORY,
    cpu_run,
    edited,
    judge_output,
    kernelproof,
    last_rerun,
    regenerate_checksums,
    slow_down,
    with_ending,
)
from support.suites import BOARDS

WRONG = {
    "failure": {"kind": "wrong", "stage": "test 1", "message": "output error is 0.9"},
    "summary": {"passed": False},
}


@pytest.fixture
def rerun(promoted, tmp_path):
    """The archive's only rerun, taken out of it."""
    last_rerun(promoted).rename(path := tmp_path / "rerun.json")
    regenerate_checksums(promoted)
    return path


def store(rerun, archive, *options):
    return kernelproof("publish", "--rerun", rerun, "--archive", archive, *options)


def status_of(archive):
    outcome = kernelproof("verify", archive, "--json")
    (board,) = outcome.json()["boards"]
    assert outcome.status == (not outcome.json()["holds"]) == (board["status"] in ("disputed", None))
    return board["status"]


@pytest.mark.parametrize(
    ("factor", "status"), [(1.3, "disputed"), (1.055, "candidate"), (0.92, "candidate"), (1, "promoted")]
)
def test_a_rerun_disputes_if_it_is_clearly_slower(promoted, rerun, factor, status):
    slow_down(rerun, "runs_ns", factor)
    assert store(rerun, promoted).status == 0 and status_of(promoted) == status


@pytest.mark.parametrize(("shortfall", "disputes"), [(1.04, False), (1.06, True)])
def test_a_cpus_wider_tolerance_excuses_no_clearly_slower_rerun(shortfall, disputes):
    run = read_record(Run, REPOSITORY / "results/small_ops/entries/cpu/kernelproof/run.json")
    best = run.summary.speedup / shortfall
    slower = run.summary.model_copy(update={"speedup": 0.97 * best, "speedup_ci": (0.9 * best, best)})
    rerun = run.model_copy(update={"summary": slower})
    result = SimpleNamespace(problem=run.problem, speedup=run.summary.speedup)
    assert contradicts(run, rerun) == disputes
    assert compare_with_record(result, run, rerun).outcome == ("not reproduced" if disputes else "reproduced")


@pytest.mark.parametrize(("gpu", "status"), [("NVIDIA H200", "disputed"), ("NVIDIA H100", "candidate")])
def test_a_wrong_rerun_is_stored_and_disputes_on_the_same_kind_of_gpu(promoted, rerun, gpu, status):
    with edited(rerun) as document:
        document |= WRONG | {"benchmarks": []}
        document["machine"]["gpu"] = gpu
    assert store(rerun, promoted).status == 0 and status_of(promoted) == status


def test_an_interrupted_rerun_says_nothing(promoted, rerun):
    with edited(rerun) as document:
        document |= WRONG | {"failure": {"kind": "interrupted", "stage": "test 1", "message": ""}}
    store(rerun, promoted).assert_one_line(1, "says nothing of the submission")


def test_the_page_and_the_terminal_show_both_runs(promoted, rerun, tmp_path):
    slow = slow_down(rerun, "runs_ns", 1.3).summary.speedup
    store(rerun, promoted)
    page = tmp_path / "page.html"
    assert kernelproof("report", promoted, "--out", page).status == 1
    for text in (page.read_text(), kernelproof("verify", promoted).out):
        assert "DISPUTED" in text and f"{slow:.3f}x" in text and "2.839x" in text and "CONSISTENT" not in text


def test_only_another_program_ends_a_dispute_and_the_rerun_is_kept(promoted, rerun, tmp_path):
    slow_down(rerun, "runs_ns", 1.3)
    store(rerun, promoted)
    original = shutil.copytree(promoted, tmp_path / "original")
    for ending, status in (
        (b"", "disputed"),
        (b"# again\n", "disputed"),
        (b"NEW = 1\n", "candidate"),
        (b"", "disputed"),
    ):
        with_ending(run := judge_output(tmp_path, root=original), ending)
        assert kernelproof("publish", run, "--archive", promoted).status == 0
        assert status_of(promoted) == status and last_rerun(promoted)


def test_an_answer_needs_a_later_rerun_that_reproduces_and_is_shown(promoted, rerun, tmp_path):
    (later := tmp_path / "later.json").write_text(rerun.read_text())
    with edited(later) as document:
        document |= {"submitted_at": "2030-01-01T00:00:00Z", "finished_at": "2030-01-01T00:01:00Z"}
    slow_down(rerun, "runs_ns", 1.3)
    store(rerun, promoted)
    store(rerun, promoted, "--answer", "A fan had failed.").assert_one_line(1, "needs a later rerun")
    assert store(later, promoted).status == 0 and status_of(promoted) == "disputed"
    store(later, promoted, "--answer", "Fine.").assert_one_line(1, "needs no answer")
    assert store(rerun, promoted, "--answer", "A fan had failed.").status == 0 and status_of(promoted) == "promoted"
    kernelproof("report", promoted, "--out", page := tmp_path / "page.html")
    assert "A fan had failed." in page.read_text() and "A fan had failed." in kernelproof("verify", promoted).out
    store(rerun, promoted, "--answer", "It has been replaced.")
    assert all(words in kernelproof("verify", promoted).out for words in ("A fan had failed.", "has been replaced."))


def plant(document, archive):
    """As somebody would who does not use `publish`."""
    Entry(archive, MOE).record("reruns", document["finished_at"], content_digest(document)).write_bytes(
        to_json(document)
    )
    regenerate_checksums(archive)


@pytest.mark.parametrize(
    "change",
    [
        {"machine": None},
        {"baseline": {"name": "cuBLAS", "version": "0.5.23"}},
        {"baseline": {"name": "SGLang", "version": "0.4.0"}},
        {"hidden": []},
        {"probes": []},
        {"hidden": [], "probes": [], "judge_digest": None},
    ],
    ids=str,
)
def test_a_lesser_rerun_does_not_verify(promoted, rerun, change):
    plant(json.loads(rerun.read_text()) | change, promoted)
    assert status_of(promoted) in ("candidate", None)


def test_the_published_samples_under_another_seed_do_not_verify(promoted, rerun):
    rerun.write_text(json.dumps(copy := json.loads(Entry(promoted, MOE).run.read_text()) | {"seed": 1}))
    store(rerun, promoted).assert_one_line(1, "the published run's samples")
    plant(copy, promoted)
    assert status_of(promoted) == "candidate"


def doubled_bytes(run):
    for case in run["benchmarks"]:
        case |= {"bytes": 2 * case["bytes"], "speed_of_light_ns": 2 * case["speed_of_light_ns"]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: run["tests"][0]["checks"][0].update(error=0.3, bound=0.4), "which the board does not allow"),
        (lambda run: run["probes"][0]["checks"][0].update(name="other", error=0.3, bound=0.4), "does not allow"),
        (lambda run: run["benchmarks"][0]["checks"].pop(), "has no check of"),
        (doubled_bytes, "does not follow from the work"),
    ],
)
@pytest.mark.parametrize("board", ["muse_bf16_proj", "muse_attention_decode", MOE, "muse_decode_layer"])
def test_what_the_board_defines_is_held_against_the_board(tmp_path, board, change, words):
    with edited(path := judge_output(tmp_path, board)) as run:
        change(run)
    faults = list(case_faults(describe(BOARDS[board]), read_record(Run, path)))
    assert any(words in fault for fault in faults), faults


def test_publishing_a_slower_run_of_the_same_program_does_not_end_a_dispute(promoted, rerun, tmp_path):
    slow_down(rerun, "runs_ns", 1.3)
    store(rerun, promoted)
    for factor in (1.28, 1.01):
        slow_down(run := judge_output(tmp_path, root=promoted), "runs_ns", factor)
        assert kernelproof("publish", run, "--archive", promoted).status == 0 and status_of(promoted) == "disputed"
        assert "against the published 2.839x" in kernelproof("verify", promoted).out


def failing(path, kind="wrong", **machine):
    with edited(path) as document:
        document |= WRONG | {"benchmarks": [], "failure": WRONG["failure"] | {"kind": kind}}
        document["machine"] |= machine
    return path


def repacked(path, files):
    """The same run, of its solution with those files changed or, with None, deleted."""
    with edited(path) as document:
        old = extract(document["judged"], "folder", path)
        new = solution_of_folder(
            path, {name: own for name, own in (dict(old.files) | files).items() if own is not None}
        )
        document |= {"judged": embed(new), "submission_sha256": new.sha256}
    return path


def statuses(archive):
    return {own["team"]: own["status"] for own in kernelproof("verify", archive, "--json").json()["boards"]}


@pytest.fixture
def cpu_archive(empty, tmp_path):
    assert kernelproof("publish", cpu_run(tmp_path), "--archive", empty, "--team", "ours").status == 0
    return empty


def test_a_wrong_output_disputes_whatever_build_of_torch_gave_it(cpu_archive, tmp_path):
    rerun = cpu_run(tmp_path, seed=1, baseline={"name": "PyTorch", "version": "2.12.0+cpu"})
    assert store(failing(rerun, torch="2.12.0+cpu"), cpu_archive).status == 0
    assert statuses(cpu_archive) == {"ours": "disputed"}


@pytest.mark.parametrize(
    ("kind", "machine", "status"),
    [
        ("crash", {}, "disputed"),
        ("error", {}, "disputed"),
        ("crash", {"torch": "2.0.0"}, "candidate"),
        ("timeout", {}, "candidate"),
        ("out of memory", {}, "candidate"),
    ],
)
def test_a_crash_disputes_on_a_like_machine(cpu_archive, tmp_path, kind, machine, status):
    assert store(failing(cpu_run(tmp_path, seed=1), kind, **machine), cpu_archive).status == 0
    assert statuses(cpu_archive) == {"ours": status}


@pytest.mark.parametrize("team", ["ours", "a new name"])
@pytest.mark.parametrize("files", [{}, {"notes.txt": b"Hello.\n"}, {"unused.py": b"X = 1\n"}], ids=str)
@pytest.mark.parametrize("evidence", ["slower", "crash"])
def test_a_dispute_follows_the_program_and_not_the_team_or_the_files(cpu_archive, tmp_path, evidence, files, team):
    rerun = cpu_run(tmp_path, name="rerun.json", seed=1)
    slow_down(rerun, "runs_ns", 2) if evidence == "slower" else failing(rerun, evidence)
    store(rerun, cpu_archive)
    again = repacked(cpu_run(tmp_path, seed=2), files)
    assert kernelproof("publish", again, "--archive", cpu_archive, "--team", team).status == 0
    assert set(statuses(cpu_archive).values()) == {"disputed"}


def changed_program(folder, seed, ending=b"NEW = 1\n"):
    path = cpu_run(folder, seed=seed)
    solution = extract(json.loads(path.read_text())["judged"], "folder", path)
    slow_down(path, "runs_ns", 1 + seed / 1000)
    return repacked(path, {solution.entry: solution.files[solution.entry] + ending})


def test_a_wrong_output_is_held_against_later_programs_until_one_passes_with_its_seed(cpu_archive, tmp_path):
    store(failing(cpu_run(tmp_path, seed=7)), cpu_archive)
    kernelproof("publish", changed_program(tmp_path, seed=8), "--archive", cpu_archive)
    assert statuses(cpu_archive) == {"ours": "disputed"} and "--seed 7" in kernelproof("verify", cpu_archive).out
    store(changed_program(tmp_path, seed=7), cpu_archive)
    assert statuses(cpu_archive) == {"ours": "verified"}
    kernelproof("publish", changed_program(tmp_path, 9, b"NEWER = 1\n"), "--archive", cpu_archive)
    assert statuses(cpu_archive) == {"ours": "disputed"}


def test_the_same_program_passing_with_the_seed_ends_nothing(cpu_archive, tmp_path):
    store(failing(cpu_run(tmp_path, seed=7)), cpu_archive)
    slow_down(passed := cpu_run(tmp_path, seed=7), "runs_ns", 1.001)
    assert store(passed, cpu_archive).status == 0 and statuses(cpu_archive) == {"ours": "disputed"}


def test_the_readme_marks_a_disputed_entry_and_ranks_another_program_above_it(cpu_archive, tmp_path):
    store(failing(cpu_run(tmp_path, seed=7)), cpu_archive)
    slow_down(slower := changed_program(tmp_path, seed=8), "runs_ns", 1.4)
    kernelproof("publish", slower, "--archive", cpu_archive, "--team", "theirs")
    first, second = (line for line in (cpu_archive / "README.md").read_text().splitlines() if "| [small_ops" in line)
    assert statuses(cpu_archive) == {"ours": "disputed", "theirs": "candidate"}
    assert "| 1 | theirs |" in first and "| - | ours |" in second and "**disputed**" in second
