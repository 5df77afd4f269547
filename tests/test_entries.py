"""Several teams and tracks in one archive."""

import json
import os
import re
from types import SimpleNamespace

import pytest

from kernelproof.judge.host import reruns
from kernelproof.records.tracks import track_of
from support.archives import (
    MOE,
    REPOSITORY,
    broken_links,
    edited,
    judge_output,
    kernelproof,
    renew_pages,
    slow_down,
    snapshot,
    with_ending,
)
from support.suites import BOARDS

H100 = "NVIDIA H100 80GB HBM3"


def visitors_run(folder, name, factor, gpu=None):
    """Of a program of its own, which is that many times slower than ours."""
    (folder / name).mkdir()
    slow_down(run := judge_output(folder / name), "runs_ns", factor)
    with_ending(run, f"NAME = {name!r}\n".encode())
    with edited(run) as document:
        if gpu:
            document["machine"]["gpu"] = gpu
            document["benchmarks"] = [own | {"speed_of_light_ns": None} for own in document["benchmarks"]]
    if gpu:
        slow_down(run, "runs_ns", 1)
    return run


def speedup_in(archive):
    return json.loads((archive / "boards" / MOE / "RESULT.json").read_text())["speedup"]


def publish(run, archive, *options):
    return kernelproof("publish", run, "--archive", archive, *options)


def standings(archive):
    return {
        (own["entry"], own["team"]): own["status"] for own in kernelproof("verify", archive, "--json").json()["boards"]
    }


def test_other_teams_and_tracks_get_entries_of_their_own_and_are_ranked_within_a_track(promoted, tmp_path):
    ours = {path: content for path, content in snapshot(promoted).items() if path.parts[0] == "results"}
    for team, factor, gpu in (("close", 1.02, None), ("far", 1.5, None), ("close", 3, H100)):
        run = visitors_run(tmp_path, f"{team}{factor}", factor * speedup_in(REPOSITORY) / speedup_in(promoted), gpu)
        assert publish(run, promoted, "--team", team).status == 0
    assert ours.items() <= snapshot(promoted).items()
    assert standings(promoted) == {
        (None, "kernelproof"): "promoted",
        ("h200/close", "close"): "candidate",
        ("h200/far", "far"): "candidate",
        ("h100-80gb-hbm3/close", "close"): "candidate",
    }
    ranked = [("1=", "kernelproof"), ("1=", "close"), ("3", "far")]
    assert re.findall(r"\| (\d=?) \| (\w+)", (promoted / "README.md").read_text()) == [*ranked, ("1", "close")]
    kernelproof("report", promoted, "--out", page := tmp_path / "page.html")
    shown = re.findall(r'"name">(?:<b class="rank">(.*?)</b> )?\w+ <small>(\w+)', page.read_text())
    assert shown == [*ranked, ("", "close")]
    elsewhere = json.loads((promoted / "boards" / MOE / "entries/h100-80gb-hbm3/close/RESULT.json").read_text())
    assert elsewhere["share_of_floor"] is None and elsewhere["baseline_us"] != BOARDS[MOE].baseline_us


def test_a_team_replaces_only_its_own_entry_and_a_rerun_goes_to_the_program_that_it_ran(promoted, tmp_path):
    for name in ("first", "second"):
        run = visitors_run(tmp_path, name, 1.1)
        assert publish(run, promoted, "--team", "visitors").status == 0
    slow_down(run, "runs_ns", 1.3)
    assert publish(run, promoted, "--rerun", "--json").json()["entry"] == "h200/visitors"
    assert standings(promoted) == {(None, "kernelproof"): "promoted", ("h200/visitors", "visitors"): "disputed"}
    kernelproof("report", promoted, "--out", page := tmp_path / "page.html")
    assert f'"rank">-</b> {MOE} <small>visitors' in page.read_text()


@pytest.mark.parametrize("team", ["../../up", "a | b [c](d)", "Zo\u00eb", "NUL", "x" * 300])
def test_any_name_of_a_team_gets_a_safe_folder_and_one_cell(promoted, tmp_path, team):
    assert publish(visitors_run(tmp_path, "run", 1.2), promoted, "--team", team).status == 0
    (folder,) = (promoted / "boards" / MOE / "entries" / "h200").iterdir()
    assert standings(promoted)[f"h200/{folder.name}", team] == "candidate" and re.fullmatch(r"[\w-]{9,64}", folder.name)
    (row,) = (line for line in (promoted / "README.md").read_text().splitlines() if folder.name in line)
    assert (row.count("|"), row.count("[")) == (8, 1)


def test_a_name_that_differs_only_in_case_is_refused(promoted, tmp_path):
    publish(visitors_run(tmp_path, "run", 1.2), promoted, "--team", "KernelProof").assert_one_line(
        2, "could be taken for"
    )


@pytest.mark.parametrize("place", ["h200/others", "cpu/visitors"])
def test_an_entry_in_the_wrong_folder_is_broken(promoted, tmp_path, place):
    publish(visitors_run(tmp_path, "run", 1.2), promoted, "--team", "visitors")
    for top in ("boards", "results"):
        os.renames(promoted / top / MOE / "entries/h200/visitors", promoted / top / MOE / "entries" / place)
    renew_pages(promoted)
    assert broken_links(promoted) == {(MOE, "cases")}


def test_a_protocol_from_a_later_release_is_refused_by_name(tmp_path):
    with edited(run := judge_output(tmp_path)) as document:
        document |= {"protocol": {"name": "graph", "version": 7}}
    for command in (["publish", run, "--archive", tmp_path], ["score", run]):
        kernelproof(*command).assert_one_line(2, run, 'version 7 of a protocol "graph"')


@pytest.mark.parametrize(
    ("gpus", "rerun"), [([], ["cpu"]), (["NVIDIA H200"], ["h200", "cpu"]), (["NVIDIA L4"], ["h200", "h100", "cpu"])]
)
def test_a_machine_reruns_the_entries_of_its_own_tracks(monkeypatch, gpus, rerun):
    monkeypatch.setattr(reruns, "gpu_names", lambda: gpus)
    claims = [SimpleNamespace(track=track_of(gpu)) for gpu in ("NVIDIA H200", "NVIDIA H100", None)]
    assert [claim.track.name for claim in reruns._runnable_here(claims)] == rerun
