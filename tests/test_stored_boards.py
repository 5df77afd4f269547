"""An archive holds the board that each run was judged under, and an audit reads that and imports none."""

import dataclasses
import json
import shutil
import sys

import pytest

from kernelproof.plugin.board import Case
from kernelproof.plugin.description import describe
from kernelproof.plugin.registry import find_board
from kernelproof.shipped.small_ops import cases as small_ops
from kernelproof.solution.packed import embed
from kernelproof.solution.sources import solution_of_file
from support.archives import (
    MOE,
    board_document,
    cpu_run,
    edited,
    judge_output,
    kernelproof,
    links_of,
    regenerate_checksums,
    slow_down,
    steadied,
)
from support.boards import install_board, install_scaffold


def ship(monkeypatch, **changes):
    """As a later release might."""
    monkeypatch.setattr(small_ops, "BOARD", dataclasses.replace(small_ops.BOARD, **changes))


def scaled_bounds(factor, bounds=small_ops.BOARD.bounds):
    return lambda params: {name: factor * bound for name, bound in bounds(params).items()}


def loosened_run(folder, monkeypatch):
    """Judged under bounds of a billion times the board's, and with an error of a thousandth of each."""
    with monkeypatch.context() as patch:
        ship(patch, bounds=scaled_bounds(1e9))
        path = cpu_run(folder, board_document("small_ops"))
    with edited(path) as run:
        for check in run["tests"][0]["checks"]:
            check |= {"error": 1e6 * check["bound"], "bound": 1e9 * check["bound"]}
    return path


def test_a_strangers_archive_is_audited_and_published_to_without_their_package(tmp_path, empty, monkeypatch):
    install_scaffold(tmp_path, monkeypatch)
    run = tmp_path / "run.json"
    assert kernelproof("judge", find_board("fresh").starter, "--device", "cpu", "--out", run).status == 0
    shutil.rmtree(tmp_path / "fresh")
    for module in ("fresh", "fresh.cases"):
        del sys.modules[module]
    assert kernelproof("publish", steadied(run), "--archive", empty).status == 0
    assert kernelproof("verify", empty, "--strict").status == 0
    assert kernelproof("report", empty, "--out", tmp_path / "page.html").status == 0
    assert "fresh" not in sys.modules
    (stored,) = (json.loads(path.read_text()) for path in empty.glob("results/fresh/boards/*.json"))
    assert stored["cpu"]["tests"][0]["bounds"]["probabilities error"] == 1e-4
    assert "softmax" in stored["statement"].lower() and "fresh.problem" in stored["sources"]


def test_a_run_under_a_loosened_board_cannot_be_published(tmp_path, empty, monkeypatch):
    outcome = kernelproof("publish", loosened_run(tmp_path, monkeypatch), "--archive", empty)
    outcome.assert_one_line(1, "a looser board")


def test_a_run_that_was_published_under_a_loosened_board_is_no_evidence_for_the_shipped_one(
    tmp_path, empty, monkeypatch
):
    run = loosened_run(tmp_path, monkeypatch)
    with monkeypatch.context() as patch:
        ship(patch, bounds=scaled_bounds(1e9))
        assert kernelproof("publish", run, "--archive", empty).status == 0
    link = links_of(empty)["board"]
    assert link["status"] == "no evidence" and "looser than the shipped board" in link["detail"]
    assert kernelproof("verify", empty, "--strict").status == 1
    assert kernelproof("verify", empty, "--json").json()["boards"][0]["status"] is None


@pytest.mark.parametrize("in_format_3", [True, False])
def test_a_board_can_gain_a_case_and_its_old_records_still_verify(tmp_path, empty, monkeypatch, in_format_3):
    older = {} if in_format_3 else {"format_version": 2, "board_digest": None}
    assert kernelproof("publish", cpu_run(tmp_path, **older), "--archive", empty).status == 0
    ship(monkeypatch, small=(*small_ops.BOARD.small, Case("one more", small_ops.BOARD.small[0].params)))
    assert kernelproof("verify", empty, "--strict").status == 0
    assert 'lacks the case "one more"' in links_of(empty)["board"]["detail"]


def test_a_shipped_board_whose_source_has_changed_is_named(tmp_path, empty):
    module = "kernelproof.shipped.small_ops.problem"
    run = cpu_run(tmp_path, board_document("small_ops") | {"sources": {module: "0" * 64}})
    kernelproof("publish", run, "--archive", empty)
    assert f"other source: {module}" in links_of(empty)["board"]["detail"]


@pytest.mark.parametrize("in_format_3", [True, False])
def test_an_edited_board_breaks_its_link(tmp_path, empty, in_format_3):
    kernelproof("publish", cpu_run(tmp_path) if in_format_3 else judge_output(tmp_path), "--archive", empty)
    (path,) = empty.glob("results/*/boards/*.json")
    with edited(path) as board:
        board["title"] = "Another problem"
    regenerate_checksums(empty)
    assert links_of(empty)["board"]["status"] == "broken"


def test_a_run_whose_board_is_not_the_one_that_it_names_is_refused(tmp_path, empty):
    run = cpu_run(tmp_path, board_digest="0" * 64)
    kernelproof("publish", run, "--archive", empty).assert_one_line(1, "does not match board_digest")


def test_a_run_cannot_escape_bounds_by_bringing_a_board_that_states_none(tmp_path, empty):
    run = cpu_run(tmp_path, board_document("small_ops") | {"has_bounds": False})
    kernelproof("publish", run, "--archive", empty).assert_one_line(1, "states no bounds")


def test_the_judge_refuses_a_board_with_no_bounds(tmp_path, monkeypatch):
    install_board(tmp_path, monkeypatch, "", bounds=None)
    (solution := tmp_path / "s.py").write_text("# okc: problem=own\ndef kernel_fn(data): ...\n")
    kernelproof("judge", solution, "--device", "cpu", "--out", tmp_path).assert_one_line(2, "has no `bounds`")


@pytest.mark.parametrize(("year", "status"), [("2026", 0), ("2027", 1)])
def test_only_a_run_from_before_hidden_cases_may_lack_them(tmp_path, empty, year, status):
    with edited(run := judge_output(tmp_path, MOE)) as document:
        document |= {"format_version": 1, "judge_digest": None, "hidden": [], "probes": [], "confinement": None}
        document |= {"board_digest": None, "board": None}
        document |= {"submitted_at": f"{year}-01-01T00:00:00Z", "finished_at": f"{year}-01-01T00:01:00Z"}
    outcome = kernelproof("publish", run, "--archive", empty)
    assert outcome.status == status and ("0 hidden cases" in outcome.err) == bool(status)


def strangers_run(folder, factor, seed):
    """Of a board that nobody has installed, with bounds of that many times those of `small_ops`."""
    board = describe(dataclasses.replace(small_ops.BOARD, name="theirs", bounds=scaled_bounds(factor)))
    path = cpu_run(folder, board.model_dump(mode="json"), problem="theirs", seed=seed)
    solution = solution_of_file(path, b"def kernel_fn(data): ...\n")
    with edited(path) as run:
        run |= {"judged_form": "file", "judged": embed(solution), "submission_sha256": solution.sha256}
        for check in (check for case in run["tests"] for check in case["checks"]):
            check["bound"] *= factor
    slow_down(path, "runs_ns", 1 + seed / 1000)
    return path


def test_a_team_under_a_loosened_copy_of_a_strangers_board_is_named_and_ranked_apart(tmp_path, empty):
    for team, factor in (("alice", 1), ("carol", 100)):
        assert (
            kernelproof("publish", strangers_run(tmp_path, factor, 1), "--archive", empty, "--team", team).status == 0
        )
    assert "Other board: theirs (cpu/carol): its board differs from that of" in kernelproof("verify", empty).out
    assert "| 1 in version B | carol |" in (empty / "README.md").read_text()


def test_a_rerun_under_a_looser_board_than_its_entrys_is_refused(tmp_path, empty):
    kernelproof("publish", strangers_run(tmp_path, 1, 1), "--archive", empty)
    kernelproof("publish", "--rerun", strangers_run(tmp_path, 100, 2), "--archive", empty).assert_one_line(1, "looser")
