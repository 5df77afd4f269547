"""The adapter inside SGLang's real classes. `make test` installs both releases' sources in `.venv` for this."""

import ast
import importlib.metadata
import importlib.util
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kernelproof.judge.audits.serving import engines
from kernelproof.judge.audits.serving.audit import left_out_in, parts_in
from kernelproof.plugin.checks import compare
from kernelproof.rules.serving import RANK_0_COLLECTIVES
from muse_kernels.servers import sglang as adapter
from muse_kernels.servers.releases import names_in
from muse_kernels.servers.sglang.releases import RELEASES
from support.interpreted import run_on_the_cpu, run_python
from support.odd_shapes import assert_holds
from support.pins import assert_admits_pins

MARLIN_FILE = "srt/layers/moe/fused_moe_triton/fused_marlin_moe.py"


@pytest.fixture(params=adapter.SGLANG_VERSIONS)
def sources(request):
    """What to put on the path for that release."""
    if (folder := Path(sys.prefix, f"sglang-{request.param}")).is_dir():
        return (folder,)
    if not importlib.util.find_spec("sglang") or importlib.metadata.version("sglang") != request.param:
        pytest.skip(f"needs SGLang {request.param}; `make test` installs it")
    return ()


def run_ranks(folder, sources, ranks, *arguments, module="support.sglang_ranks"):
    def run(rank):
        command = module, folder, rank, ranks, *arguments
        return run_on_the_cpu(*command, sglang=sources, GLOO_SOCKET_IFNAME="lo")

    folder.mkdir()
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def test_attention_is_right_under_the_interpreter_and_keeps_the_reserved_slot_clean(sources):
    printed = run_on_the_cpu("support.sglang_calls", "cpu", "linear", "attention", sglang=sources)
    assert "linear holds" in printed and "attention holds" in printed


@pytest.mark.gpu
def test_the_hooks_agree_with_the_functions_that_they_replace(sources):
    printed = run_python("-m", "support.sglang_calls", "cuda", "linear", "attention", path=sources)
    assert "linear holds" in printed and "attention holds" in printed


def test_two_ranks_give_what_one_does_and_what_sglangs_own_steps_do(sources, tmp_path):
    for log in (*run_ranks(tmp_path / "one", sources, 1), *run_ranks(tmp_path / "two", sources, 2)):
        assert parts_in(log) == dict.fromkeys(("linear", "experts", "layer"), "ours")
        assert "originals: []" in log and "refusal: MUSE_KERNELS_SGLANG has repacked the weights" in log
    alone, first, second = (torch.load(tmp_path / name) for name in ("one/0.pt", "two/0.pt", "two/1.pt"))
    assert all(map(torch.equal, first["fused"], second["fused"]))
    for expected in (alone["fused"], alone["steps"], first["steps"]):
        for pair in zip(first["fused"], expected, strict=True):
            assert_holds(compare("output", *pair, 0.006))


def shared_products(ranks):
    """The tokens, rows and columns of the pooler's and the unpooler's product on the first rank, by the batch."""
    prefilled = -(-5 // ranks)
    return {
        2: [(2, 128 // ranks, 256), (2, 256 // ranks, 128)],
        5: [(prefilled, 128, 256), (prefilled, 256, 128)],
    }


@pytest.mark.parametrize("sources", ["1.0.1"], indirect=True)
def test_ranks_share_the_poolers_out_and_a_lone_one_makes_the_products_of_the_first(sources, tmp_path):
    logs = run_ranks(tmp_path / "four", sources, 4, module="support.sglang_slices")
    (lone_log,) = run_ranks(tmp_path / "lone", sources, 1, module="support.sglang_slices")
    for log in (*logs, lone_log):
        assert parts_in(log) == dict.fromkeys(("linear", "experts", "layer"), "ours")
    assert left_out_in(lone_log) == sorted(RANK_0_COLLECTIVES)
    ranks, lone = [torch.load(path) for path in sorted(tmp_path.glob("four/*.pt"))], torch.load(tmp_path / "lone/0.pt")
    for tokens in (2, 5):
        for steps in ("fused", "steps"):
            assert ranks[0][steps, tokens]["products"] == shared_products(4)[tokens]
            assert lone[f"timed {steps}", tokens]["products"] == shared_products(8)[tokens]
        assert lone["timed stock", tokens]["products"] == shared_products(8)[tokens]
        pairs = [(rank[steps, tokens], lone["whole", tokens]) for rank in ranks for steps in ("fused", "steps")]
        for found, expected in (*pairs, (lone["answering", tokens], lone["whole of repeats", tokens])):
            for pair in zip(found["outputs"], expected["outputs"], strict=True):
                assert_holds(compare("output", *pair, 0.006))


@pytest.mark.parametrize(
    ("argument", "reason", "parts"),
    [
        ("enable_deterministic_inference=True", "deterministic mode is on", ("linear", *adapter.MUSE_SPARK_PARTS)),
        ("enable_memory_saver=True", "replace its weights", ("linear", "experts", "layer")),
    ],
)
def test_a_feature_that_we_cannot_serve_leaves_the_weights_to_sglang_and_the_log_says_why(
    sources, tmp_path, argument, reason, parts
):
    (log,) = run_ranks(tmp_path / "one", sources, 1, argument)
    assert set(parts_in(log)) == set(parts) and all(reason in line for line in parts_in(log).values())
    assert log.count("experts is") == 1 and "0.mlp.experts.down_proj" in log and "refusal: None" in log


def test_other_models_experts_are_served_in_marlins_place_with_one_copy_of_the_weights(sources, tmp_path):
    printed = run_on_the_cpu("support.sglang_marlin", tmp_path, sglang=sources, GLOO_SOCKET_IFNAME="lo")
    assert "both formats hold" in printed and "weighted inputs stay Marlin's" in printed
    assert "INT4 holds" in printed and "the audit's weights and options hold" in printed


def test_other_models_attention_is_served_on_the_flashattention_backend(sources):
    printed = run_on_the_cpu("support.sglang_gqa", "cpu", sglang=sources)
    assert "gqa holds" in printed and "micro-batches keep their tables" in printed


def test_one_layer_of_ours_on_one_rank_is_logged_and_every_rank_refuses_updates_and_saves(sources, tmp_path):
    first, second = run_ranks(tmp_path / "two", sources, 2, module="support.sglang_startup")
    assert parts_in(first)["marlin"] == "SGLang's in only 1 of 2 layers, because a block scale is negative or NaN"
    assert parts_in(second)["marlin"] == "SGLang's, because a block scale is negative or NaN"
    for log in (first, second):
        assert set(parts_in(log)) == {"linear", "marlin", "gqa"}, "`all` says nothing of Muse Spark's own parts"
    assert "refusals hold" in first and "refusals hold" in second


def test_in_a_pipeline_only_the_part_that_can_spare_an_sm_is_ours(sources, tmp_path):
    for printed in run_ranks(tmp_path / "two", sources, 2, module="support.sglang_pipeline"):
        assert "linear: None" in printed
        for part in ("experts", "attention", "layer", "marlin", "gqa"):
            assert f"{part}: pipeline parallelism waits on an SM" in printed


def test_two_batch_overlap_leaves_the_parts_that_need_every_sm_to_sglang(sources, tmp_path):
    (log,) = run_ranks(tmp_path / "one", sources, 1, "enable_two_batch_overlap=True")
    parts = parts_in(log)
    assert parts.pop("linear") == "ours"
    assert set(parts) == {"experts", "attention", "layer"} and all("two-batch" in line for line in parts.values())


def test_the_kernels_extra_admits_whatever_sglang_pins(sources):
    sglang = next(importlib.metadata.distributions(name="sglang", path=[*map(str, sources), *sys.path]))
    assert_admits_pins(sglang)


def test_sglang_can_find_the_plugin_and_loading_it_imports_no_torch():
    (entry,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="muse_kernels")
    assert entry.load() is adapter.register
    run_python("-c", "import sys, muse_kernels.servers.sglang as a; a.register(); assert 'torch' not in sys.modules")


@pytest.mark.parametrize(
    ("switch", "parts"),
    [("", []), ("all", adapter.PARTS), ("Experts, linear", ["linear", "experts"]), ("marlin", ["marlin"])],
)
def test_the_switch_chooses_the_parts(monkeypatch, switch, parts):
    monkeypatch.setenv("MUSE_KERNELS_SGLANG", switch)
    assert adapter.SGLANG.chosen_parts() == list(parts)


def test_a_mistyped_switch_is_named(monkeypatch):
    monkeypatch.setenv("MUSE_KERNELS_SGLANG", "moe")
    with pytest.raises(ValueError, match='has "moe"'):
        adapter.register()


def package_in(sources):
    return sources[0] / "sglang" if sources else Path(importlib.util.find_spec("sglang").origin).parent


@pytest.fixture
def checkout(sources, tmp_path):
    """A copy of the files that `marlin` relies on, with no version at all."""
    for name in names_in(adapter.modules_for(["marlin"])):
        file, _ = RELEASES.locate(package_in(sources), name)
        (copy := tmp_path / file.relative_to(package_in(sources))).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    return tmp_path


def registry_for(monkeypatch, checkout):
    """Makes the checkout the SGLang that `marlin` is asked for in, and gives its registry of hooks."""
    monkeypatch.setenv("MUSE_KERNELS_SGLANG", "marlin")
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__path__=[str(checkout)]))
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", module := mock.Mock())
    return module.HookRegistry


def test_the_stored_digests_are_those_of_each_release_and_the_latest_has_every_name(sources):
    stored = json.loads(RELEASES.digests.read_text())
    found = RELEASES.digests_of(package_in(sources), names_in(adapter.modules_for(adapter.PARTS)))
    assert tuple(stored) == adapter.SGLANG_VERSIONS
    assert found in stored.values()
    assert all(stored[adapter.SGLANG_VERSIONS[-1]].values())


def test_comments_layout_other_functions_and_the_version_do_not_count(checkout, monkeypatch):
    file = checkout / MARLIN_FILE
    file.write_text(f"# A comment.\n{ast.unparse(ast.parse(file.read_text()))}\ndef another(): pass\n")
    registry = registry_for(monkeypatch, checkout)
    adapter.register()
    assert registry.register.called


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("def fused_marlin_moe(", "def fused_marlin_moe(first,"),
        lambda text: text.replace("def fused_marlin_moe(", "def renamed("),
        lambda text: f"{text}\nif True:\n    fused_marlin_moe = print\n",
    ],
    ids=["changed", "renamed", "replaced"],
)
def test_a_checkout_that_changed_a_hooked_function_is_refused_by_its_name(checkout, monkeypatch, edit):
    file = checkout / MARLIN_FILE
    file.write_text(edit(file.read_text()))
    registry = registry_for(monkeypatch, checkout)
    with pytest.raises(RuntimeError, match=r"relies on: sglang\.srt\.[\w.]+\.fused_marlin_moe\. Install"):
        adapter.register()
    assert not registry.register.called


@pytest.mark.parametrize("version", ["1.0.1.post1", "1.0.1+cu130"])
def test_the_serving_audit_takes_another_build_of_a_release(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    monkeypatch.setattr(engines, "gpu_uuids", lambda: ["a GPU"])
    assert engines.ENGINES["sglang"].installed().version == version
