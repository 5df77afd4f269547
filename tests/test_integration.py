"""The decode loop tells a sound kernel from one that goes wrong over time, and its record decides promotion."""

import runpy
import sys

import pytest
import torch

from kernelproof.archive.layout import Entry
from kernelproof.archive.publication import publish_integration
from kernelproof.cli.options import archive_at
from kernelproof.judge.audits.decode_loop import worker as looping
from kernelproof.judge.guards.memory import copy_into
from kernelproof.plugin.problem import Setting
from kernelproof.records.base import Failure, Overhead
from kernelproof.records.files import read_record
from kernelproof.records.integration import Integration, LoopSamples
from kernelproof.rules.integration import summarise_loop
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_decode_layer.decode_loop import DecodeLoop
from support.archives import (
    MOE,
    broken_links,
    edited,
    judge_output,
    kernelproof,
    regenerate_checksums,
    with_ending,
)
from support.suites import BOARDS

LAYER = "muse_decode_layer"


def samples(ns=900, drift=(0.03,) * 4, baseline_drift=0.03):
    return LoopSamples(
        replay_overhead=Overhead(overhead_ns=0),
        runs_ns=[ns] * 256,
        baseline_runs_ns=[1000] * 256,
        drift=[stretch for stretch in drift for _ in range(64)],
        baseline_drift=[baseline_drift] * 256,
    )


@pytest.mark.parametrize(
    ("loop", "passes"),
    [
        (samples(), True),
        (samples(ns=995), False),
        (samples(drift=(0.02, 0.02, 0.02, 0.05)), False),
        (samples(drift=(0.5,) * 4, baseline_drift=0.8), False),
    ],
    ids=["quicker and as close", "within the noise", "drifts late", "both lost"],
)
def test_a_loop_passes_only_if_it_is_quicker_and_stays_as_close(loop, passes):
    assert summarise_loop(loop).passed == passes


def test_a_kernel_that_forgets_the_cache_store_is_right_at_first_and_then_drifts(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfp4", nvfp4)
    starter, loop = runpy.run_path(str(BOARDS[LAYER].starter)), DecodeLoop(Setting(torch.device("cpu"), seed=1))

    def forgetful(data, state):
        return starter["kernel_fn"](data | {name: data[name].clone() for name in ("k_cache", "v_cache")}, state)

    loop.steps = 6
    paths = (loop.with_submission(LAYER, starter["prepare"], call) for call in (forgetful, starter["kernel_fn"]))
    steppers = [lambda step, path=path: (copy_into(path.data, step), path()) for path in paths]
    forgetting, right = looping.run_loop(loop, 2, *steppers)
    assert forgetting.drift[0] == right.drift[0] and max(right.drift) < 0.02
    assert forgetting.drift[-1] > 0.06


@pytest.fixture
def archive(promoted):
    return promoted


def stored(archive):
    return next((archive / "results" / MOE / "integration").iterdir())


def store(record, archive):
    return publish_integration(record, archive_at(archive), Entry(archive, MOE))


def status_of(archive):
    return next(board for board in kernelproof("verify", archive, "--json").json()["boards"] if board["name"] == MOE)[
        "status"
    ]


def test_without_its_audit_or_with_one_that_failed_a_board_is_only_verified(archive):
    record, slow = read_record(Integration, stored(archive)), samples(ns=1100)
    failed = store(record.model_copy(update={"samples": slow, "summary": summarise_loop(slow)}), archive)
    assert not broken_links(archive) and status_of(archive) == "verified"
    for path in failed.parent.iterdir():
        path.unlink()
    regenerate_checksums(archive)
    assert status_of(archive) == "verified"


def test_a_changed_sample_or_a_made_up_summary_breaks_the_link(archive):
    record = read_record(Integration, path := stored(archive))
    with edited(path) as document:
        document["samples"]["runs_ns"][0] += 1
    regenerate_checksums(archive)
    assert broken_links(archive) == {(MOE, "integration")}
    path.unlink()
    regenerate_checksums(archive)
    store(record.model_copy(update={"samples": samples(ns=1100)}), archive)
    assert broken_links(archive) == {(MOE, "integration")}


def test_an_audit_with_a_failure_cannot_pass(archive):
    failure = Failure(kind="wrong", stage="step 3", message="NaN")
    store(read_record(Integration, stored(archive)).model_copy(update={"failure": failure}), archive)
    assert broken_links(archive) == {(MOE, "integration")}


def test_the_audits_of_other_code_are_kept_but_do_not_count(archive, tmp_path):
    with_ending(path := judge_output(tmp_path, root=archive), b"\nOTHER = 1\n")
    assert kernelproof("publish", path, "--archive", archive).status == 0
    assert stored(archive) and status_of(archive) == "candidate"
    assert "of the earlier program" in kernelproof("verify", archive, "--history", "--json").out
