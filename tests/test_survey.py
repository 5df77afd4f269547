import json
import os
import runpy
import signal
from types import SimpleNamespace

import pytest
import torch
from jsonschema import Draft202012Validator

import muse_kernels
from kernelproof.archive.audit import audit
from kernelproof.cli.options import archive_at
from kernelproof.judge.audits.survey import crew
from kernelproof.judge.audits.survey.audit import Request, keep, run_survey
from kernelproof.judge.audits.survey.operators.experts import Experts
from kernelproof.judge.audits.survey.plan import one_of_each_kind, planned
from kernelproof.records.survey import Survey
from kernelproof.report.survey import case_table, summary_table
from kernelproof.rules.survey import survey_faults
from muse_kernels.moe.formats.fp4 import FULL_SCALE_BYTES, scale_bytes_for
from support import tiny_survey
from support.archives import REPOSITORY, edited, kernelproof, regenerate_checksums

H200, H100 = "NVIDIA H200", "NVIDIA H100 80GB HBM3"
CHECK = {"name": "output error", "error": 0.001, "bound": 0.01}
CONDITIONS = {"samples": 100, "other_processes": 0, "throttled_samples": 0, "throttles": []}
CLOCKS = {"sm_mhz": 1980, "least_sm_mhz": 1500, "max_sm_mhz": 1980, "memory_mhz": 3201}


def measurement(ns):
    return {"median_ns": ns, "runs_ns": [ns + 990, ns + 1000, ns + 1500], "overhead_ns": 1000, "check": dict(CHECK)}


def made_up(gpu=H200, day=1):
    """Three cases of `Linear`: two of up to 32 tokens at 2x and 8x, and one above that at 0.5x."""
    floor = 4_800_000 / {H200: 4800, H100: 3350}[gpu]
    cases = [
        measurement(4000)
        | {"operator": "Linear", "name": f"tokens={tokens}", "mode": mode, "tokens": tokens, "is_drawn": False}
        | {"bytes": 4_800_000, "flops": 0, "floor_ns": floor, "slower_peers": []}
        | {"peer": measurement(peer_ns) | {"name": "cuBLAS"}}
        for tokens, peer_ns in ((1, 8000), (32, 32_000), (33, 2000))
        for mode in ("graph", "eager")
    ]
    versions = dict.fromkeys(("driver", "cuda", "torch", "triton", "python", "platform"), "1")
    return {
        "format_version": 3,
        "finished_at": f"2026-01-0{day}T00:00:00Z",
        "seed": 1,
        "library_digest": "0" * 64,
        "machine": {"gpu": gpu, **versions},
        "libraries": {},
        "conditions": CONDITIONS | CLOCKS,
        "coverage": "full",
        "planned": 3,
        "without": [],
        "cases": cases,
        "untimed": [],
    }


def publish(document, root):
    (path := root.parent / "survey.json").write_text(json.dumps(document))
    return kernelproof("publish", path, "--archive", root)


def survey_link(root, with_history=False):
    return next(link for link in audit(archive_at(root), with_history=with_history).links if link.link == "survey")


def labels(seed, is_drawn):
    return [own.label_of(load) for own in planned(seed) for load in own.loads if own.is_drawn == is_drawn]


def test_every_public_operator_is_surveyed_even_quickly():
    helpers = {"KVCache", "Int4Weight", "Mxfp4Weight", "Nvfp4Weight", "Swiglu", "load_experts", "path_of", "precompile"}
    operators = set(muse_kernels.__all__) - helpers
    assert {subject.operator for subject in one_of_each_kind(planned(0))} == operators


@pytest.mark.parametrize("seed", range(5))
def test_a_fifth_of_the_cases_are_drawn_and_none_comes_twice(seed):
    listed, drawn = labels(seed, False), labels(seed, True)
    assert len(drawn) / len(listed + drawn) == pytest.approx(0.2, abs=0.01)
    assert len(set(listed + drawn)) == len(listed + drawn)


def test_the_seed_changes_only_the_drawn_cases():
    assert labels(1, False) == labels(2, False)
    assert labels(1, True) == labels(1, True) != labels(2, True)


def test_words_select_cases_with_no_gpu():
    listed = kernelproof("survey", "--list", "--json", "--seed", 1, "--case", "tokens=1 linear llama3.1-8b tp1")
    assert listed.json()["cases"] == [{"operator": "Linear", "name": "llama3.1-8b tp1 qkv 6144x4096 tokens=1"}]


@pytest.mark.parametrize(("option", "words"), [("--case", "no case"), ("--without", "names no peer")])
def test_words_that_name_nothing_are_refused(option, words):
    kernelproof("survey", "--list", option, "nonsense").assert_one_line(2, words)


def test_the_summary_has_each_groups_geometric_mean():
    rows = summary_table(Survey.model_validate(made_up())).rows
    assert [row[:7] for row in rows] == [
        ["Linear, up to 32 tokens", "cuBLAS", "2 of 2", "4.00x", "2.00x", "0", "25%"],
        ["Linear, above 32 tokens", "cuBLAS", "1 of 1", "0.50x", "0.50x", "1", "25%"],
    ]


def test_the_worst_gap_comes_first():
    rows = case_table(Survey.model_validate(made_up())).rows
    assert [row[1] for row in rows] == ["tokens=33", "tokens=1", "tokens=32"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda own: own.update(coverage="partial"), "interrupted"),
        (lambda own: own.update(coverage="selected"), "selected"),
        (lambda own: own.update(planned=4), "3 of its 4"),
        (lambda own: own["cases"].pop(), "one mode only"),
        (lambda own: own["conditions"].update(other_processes=1), "other processes"),
        (lambda own: own["conditions"].update(throttled_samples=50, throttles=["heat"]), "throttled"),
        (lambda own: own["cases"][0].update(median_ns=3999), "median_ns"),
        (lambda own: own["cases"][0]["peer"].update(median_ns=9000), "cuBLAS: median_ns"),
        (lambda own: own["cases"][1].update(host_ns=5, host_runs_ns=[6]), "host_ns"),
        (lambda own: own["cases"][0].update(floor_ns=2000), "floor_ns"),
        (lambda own: own["cases"][0].update(measurement(400)), "below the floor"),
        (lambda own: own["cases"][0]["check"].update(error=0.5), "output error"),
        (lambda own: own["cases"][0].update(slower_peers=[measurement(7000) | {"name": "other"}]), "not the fastest"),
    ],
)
def test_no_archive_takes_a_survey_that_does_not_hold(spoil, words, empty):
    spoil(document := made_up())
    publish(document, empty).assert_one_line(1, "cannot be published", words)


def test_the_power_cap_alone_is_no_disturbance():
    (document := made_up())["conditions"].update(throttled_samples=50, throttles=["power cap"])
    assert not list(survey_faults(Survey.model_validate(document)))


def test_a_survey_alone_makes_no_archive(empty):
    publish(made_up(), empty).assert_one_line(2, "not an archive")


def test_a_survey_that_cannot_be_stored_is_still_saved(empty, tmp_path):
    kept = keep(Survey.model_validate(made_up()), tmp_path / "survey.json", archive_at(empty))
    assert "not an archive" in kept.not_stored
    schema = json.loads((REPOSITORY / "schemas" / "survey.schema.json").read_text())
    Draft202012Validator(schema).validate(json.loads(kept.path.read_text()))


def test_the_latest_survey_of_each_track_counts_and_the_rest_are_history(experts_archive):
    for document in (made_up(day=2), made_up(H100), made_up(day=1)):
        publish(document, experts_archive)
    found = audit(archive_at(experts_archive))
    assert found.verified
    assert [(own.record.machine.gpu, own.path.name[:10]) for own in found.surveys] == [
        (H100, "2026-01-01"),
        (H200, "2026-01-02"),
    ]
    history_names = runpy.run_path(str(REPOSITORY / "hatch_build.py"))["history_names"]
    (superseded,) = history_names(experts_archive)  # which the wheel leaves out
    with edited(experts_archive / superseded) as document:
        document["seed"] = 2
    regenerate_checksums(experts_archive)
    assert survey_link(experts_archive).status == "holds"
    assert "digest in its name" in survey_link(experts_archive, with_history=True).detail


def test_an_index_cannot_hide_the_latest_survey(experts_archive):
    publish(made_up(), experts_archive)
    (path,) = experts_archive.glob("results/survey/*")
    path.with_name("index.json").write_text(json.dumps({"format_version": 3, "programs": {}, "history": [path.name]}))
    regenerate_checksums(experts_archive)
    assert "is the latest survey" in survey_link(experts_archive, with_history=True).detail


def test_no_board_may_be_named_survey(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernelproof("new-board", "survey").assert_one_line(2, "cannot name a board")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A real worker's survey on the CPU, which is interrupted before its last subject."""
    faulty = [tiny_survey.subject("Linear", {"n": 32, "k": 64}, title=title) for title in tiny_survey.FAULTS]
    refused = tiny_survey.subject("paged_gqa", tiny_survey.GQA | {"dim": 48}, tiny_survey.DECODE, "odd")
    subjects = [*faulty, refused, *tiny_survey.SUBJECTS, tiny_survey.subject("Linear", {"n": 32, "k": 64}, title="end")]

    def interrupt_at_the_end(stage, done, total):
        if (stage, done) == ("timing", total - 1):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job starts without
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crew, "WORKER", "support.tiny_survey")
        patch.setenv("PYTHONPATH", str(REPOSITORY / "tests"), prepend=os.pathsep)
        request = Request(1, subjects, "full", without=("torch forward",))
        return run_survey(request, "cpu", 1, tmp_path_factory.mktemp("logs"), interrupt_at_the_end)


def causes(survey, title):
    return {own.side: own.kind for own in survey.untimed if own.name.startswith(title)}


def peer_of(survey, title):
    (case,) = (case for case in survey.cases if case.name.startswith(title))
    return case.peer


def test_each_operator_and_torch_agree_with_the_reference(tiny):
    assert {case.label for case in tiny.cases} >= {own.label_of(own.loads[0]) for own in tiny_survey.SUBJECTS}
    assert {own.kind for own in tiny.untimed if own.name.startswith("tiny")} == {"missing"}


def test_an_interrupted_survey_keeps_its_cases_and_is_partial(tiny):
    assert (tiny.coverage, any(case.name.startswith("end") for case in tiny.cases)) == ("partial", False)


def test_a_refused_shape_is_recorded(tiny):
    assert causes(tiny, "odd")["muse_kernels"] == "refused"


def test_a_wrong_answer_gets_no_time(tiny):
    assert causes(tiny, "wrong") == {"muse_kernels": "wrong"}
    assert not any(case.name.startswith("wrong") for case in tiny.cases)


def test_a_peer_that_kills_its_worker_is_blamed_and_the_case_is_still_timed(tiny):
    assert causes(tiny, "fatal") == {"fatal": "crash"}
    assert peer_of(tiny, "fatal").name == "cuBLAS"


def test_a_peer_can_be_left_out_of_some_cases(tiny):
    assert causes(tiny, "forward")["torch"] == "left out"
    assert peer_of(tiny, "forward") is None


def test_the_surveys_random_nvfp4_experts_take_the_layout_of_trained_ones():
    sizes = {"total": 2, "local": 2, "hidden": 128, "inner": 64, "top_k": 1, "is_gpt_oss": False}
    weights = Experts(SimpleNamespace(sizes=sizes), torch.device("cpu"), seed=0).reference.weights
    assert {scale_bytes_for(weights[f"share.{matrix}_sf"]) for matrix in ("w13", "w2")} == {FULL_SCALE_BYTES}
