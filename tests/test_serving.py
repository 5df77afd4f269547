"""A serving record passes only on all its evidence, and the audit and the docs follow from its samples."""

import copy
import importlib.metadata
import json
import sys
from pathlib import Path

import pytest
import torch

from kernelproof.archive.publication import publish_serving
from kernelproof.cli.options import archive_at
from kernelproof.judge.audits import integration
from kernelproof.judge.audits.serving import audit, engines
from kernelproof.judge.audits.serving.broken import break_the_experts
from kernelproof.judge.audits.serving.job import LEFT_OUT
from kernelproof.judge.audits.serving.models import find_model
from kernelproof.judge.audits.serving.weights import fill_weights
from kernelproof.records.files import read_record
from kernelproof.records.serving import Serving
from kernelproof.rules.serving import RANK_0_COLLECTIVES, SERVED_BOARD, shortfalls, summarise_serving
from muse_kernels.moe import experts
from muse_kernels.moe.problem import Routes
from support.archives import (
    REPOSITORY,
    broken_links,
    edited,
    judge_output,
    kernelproof,
    links_of,
    regenerate_checksums,
    renew_pages,
    snapshot,
)

STORED = sorted(REPOSITORY.glob("results/*/serving/*.json"))
PARTS = "linear", "experts", "attention", "layer"


def record_with(change=lambda _: None):
    """A record that passes, unless `change` does something to its samples."""
    document = json.loads(STORED[0].read_text())
    samples = document["samples"]
    samples["ours"]["prefills"] = copy.deepcopy(samples["stock"]["prefills"])
    change(samples)
    record = Serving.model_validate(document)
    return record.model_copy(update={"summary": summarise_serving(record.samples, PARTS)})


def scaled(own, field, factor):
    own[field] = [round(value * factor) for value in own[field]]


CHANGES = {
    "layer is SGLang's": lambda s: s["ours"]["parts"].update(layer="SGLang's, because LoRA is on"),
    "attention is not in the log": lambda s: s["our_answers"]["parts"].pop("attention"),
    "a stock server had the plug-in": lambda s: s["stock"]["parts"].update(linear="ours"),
    "did not leave out the same collectives": lambda s: s["ours"].update(left_out=["all-gather of slices"]),
    "batch 32 with 16384 tokens is not always quicker": lambda s: scaled(s["ours"]["decodes"][-1], "long_ns", 2),
    "prefill of 16384 tokens is 1.040": lambda s: scaled(s["ours"]["prefills"][1], "runs_ns", 1.04),
    "memory after loading is 1.040": lambda s: s["ours"].update(loaded_bytes=round(1.04 * s["stock"]["loaded_bytes"])),
    "memory at the end is 2.000": lambda s: s["ours"].update(final_bytes=2 * s["stock"]["final_bytes"]),
    "from stock, above": lambda s: s["our_answers"].update(logprobs=s["broken_answers"]["logprobs"]),
    "lets a broken kernel pass": lambda s: s["broken_answers"].update(logprobs=s["our_answers"]["logprobs"]),
}


@pytest.mark.parametrize("shortfall", CHANGES)
def test_each_shortfall_fails_a_record_that_passes_without_it(shortfall):
    assert record_with().summary.passed
    record = record_with(CHANGES[shortfall])
    assert not record.summary.passed and all(shortfall in found for found in shortfalls(record.samples, PARTS))


def serving_link(archive):
    return links_of(archive, "--history")["serving"]


def test_a_changed_sample_breaks_the_link(layer_archive):
    with edited(max(layer_archive.glob("results/*/serving/*"))) as document:
        document["samples"]["ours"]["prefills"][0]["runs_ns"][0] += 1
    regenerate_checksums(layer_archive)
    assert broken_links(layer_archive) == {(SERVED_BOARD, "serving")}


def test_a_made_up_summary_and_a_missing_load_break_the_link(layer_archive):
    failed = record_with(CHANGES["prefill of 16384 tokens is 1.040"])
    flattering = failed.model_copy(update={"summary": failed.summary.model_copy(update={"passed": True})})
    partial = record_with(lambda samples: [samples[side]["decodes"].pop() for side in ("stock", "ours")])
    for record, cause in (
        (flattering, "does not follow from its samples"),
        (partial, "samples of every standard load"),
    ):
        path = publish_serving(record, archive_at(layer_archive))
        link = serving_link(layer_archive)
        assert link["status"] == "broken" and cause in link["detail"]
        path.unlink()
        renew_pages(layer_archive)


def test_samples_that_cannot_be_compared_are_refused_in_one_line(layer_archive):
    with edited(path := max(layer_archive.glob("results/*/serving/*"))) as document:
        document["samples"]["our_answers"]["logprobs"]["prefill"].pop()
    kernelproof("verify", layer_archive).assert_one_line(2, path, "not of the same positions")


def test_the_link_says_which_records_are_of_the_published_kernels_and_publishing_keeps_them(layer_archive, tmp_path):
    published = json.loads((layer_archive / "boards" / SERVED_BOARD / "RESULT.json").read_text())["ast_digest"]
    for path in layer_archive.glob("results/*/serving/*"):
        path.unlink()
    renew_pages(layer_archive)
    for digest in (published, "0" * 64):
        publish_serving(record_with().model_copy(update={"ast_digest": digest}), archive_at(layer_archive))
    assert kernelproof("publish", judge_output(tmp_path, SERVED_BOARD), "--archive", layer_archive).status == 0
    detail = serving_link(layer_archive)["detail"]
    assert (detail.count("passed: "), detail.count("with other kernels")) == (2, 1)


@pytest.mark.parametrize(("gpu", "is_stored"), [("NVIDIA H200", True), ("NVIDIA H100", False)])
def test_the_command_stores_a_record_of_an_h200_and_keeps_any_other(
    layer_archive, tmp_path, monkeypatch, gpu, is_stored
):
    record = record_with()
    record = record.model_copy(update={"machine": record.machine.model_copy(update={"gpu": gpu})})
    monkeypatch.setattr(engines.Engine, "installed", lambda _: record.engine)
    monkeypatch.setattr(integration, "audit_serving", lambda *_: record)
    before = snapshot(layer_archive)
    outcome = kernelproof(
        "integrate", "--engine", "sglang", "--archive", layer_archive, "--out", tmp_path / "runs", "--json"
    )
    assert outcome.status == 0 and (snapshot(layer_archive) != before) == is_stored and not broken_links(layer_archive)
    assert read_record(Serving, tmp_path / outcome.json()["record"]) == record


@pytest.fixture
def integrate_rank_0(layer_archive, tmp_path, monkeypatch):
    """The command, with servers that replay a stored record and log that they have left out those collectives."""
    server = REPOSITORY / "tests" / "support" / "replayed_server.py"
    monkeypatch.setattr(engines, "gpu_uuids", lambda: ["a GPU"])
    monkeypatch.setattr(audit, "_digests", lambda: ("0" * 64, "1" * 64))

    def run(version, *collectives):
        monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
        lines = (f"{LEFT_OUT} {name}" for name in collectives)
        monkeypatch.setattr(audit, "CLIENT", (sys.executable, "-P", server, STORED[0], *lines))
        places = "--archive", layer_archive, "--out", tmp_path / "runs"
        return kernelproof("integrate", "--engine", "sglang", "--model", "muse-spark-rank0", *places, "--json")

    return run


def test_rank_0_of_eight_is_stored_beside_the_whole_matrices_and_says_what_was_left_out(
    integrate_rank_0, layer_archive
):
    record = read_record(Serving, Path(integrate_rank_0("1.0.1", *RANK_0_COLLECTIVES).json()["record"]))
    assert (record.setup["rank"], record.setup["ranks"], record.setup["collectives"]) == (0, 8, "left out")
    assert record.samples.stock.left_out == record.samples.ours.left_out == sorted(RANK_0_COLLECTIVES)
    link = links_of(layer_archive)["serving"]
    assert link["status"] != "broken"
    assert all(name in link["detail"] for name in ("SGLang 1.0.1,", "1.0.1 as rank 0 of 8 without collectives"))


def test_servers_that_sliced_nothing_are_not_stored_as_rank_0_of_eight(integrate_rank_0):
    assert "left out no collective" in integrate_rank_0("1.0.1").json()["not_stored"]
    integrate_rank_0("0.5.23").assert_one_line(2, "laid out as by SGLang 1.0.1")


def test_another_release_or_board_is_refused_in_one_line(layer_archive, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.4.0")
    kernelproof("integrate", "--engine", "sglang", "--archive", layer_archive).assert_one_line(2, "not 0.4.0")
    kernelproof("integrate", "muse_bf16_proj", "--engine", "sglang").assert_one_line(2, "takes no board")


def test_a_part_that_was_ever_sglangs_counts_as_sglangs():
    lines = ["attention is SGLang's, because the drafts are no chains", "attention is ours", "experts is ours"]
    log = "".join(f"[12:00:00 TP0] MUSE_KERNELS_SGLANG: {line}\n" for line in lines)
    assert audit.parts_in(log) == {"attention": "SGLang's, because the drafts are no chains", "experts": "ours"}


@pytest.mark.parametrize("name", ["muse-spark", "qwen3-30b-a3b"])
def test_a_weight_follows_from_its_name_and_the_seed_whatever_else_the_model_has(name):
    def first_weight(layers, seed):
        fill_weights(
            model := torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers))), find_model(name), seed
        )
        return model[0].weight

    assert torch.equal(first_weight(1, 0), first_weight(3, 0)) and not torch.equal(
        first_weight(1, 0), first_weight(1, 1)
    )


def test_the_broken_server_sends_every_batch_to_the_neighbouring_experts_on_every_path(monkeypatch):
    paths = {name for name in experts.routed_experts.__code__.co_names if name.endswith("_experts")} - {
        "routed_experts"
    }
    for name in paths:
        monkeypatch.setattr(experts, name, lambda x, routes, weights: routes.ids)
    break_the_experts()
    routes = Routes(torch.tensor([[0, 1, 6]]), None)
    found = {name: getattr(experts, name)(None, routes, None, are_routes_ready=True).tolist() for name in paths}
    assert paths and found == {name: [[1, 0, 7]] for name in paths}
