"""The plug-ins inside the real vLLM and Transformers, on a CPU. `make test` installs both in `.venv` for this.

Importing either takes seconds, so each has one process, which prints a line for every scenario that holds.
"""

import importlib.metadata
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from muse_kernels.servers import vllm as plugin
from muse_kernels.servers.releases import names_in
from muse_kernels.servers.vllm.releases import RELEASES
from support.interpreted import run_on_the_cpu, run_python
from support.pins import assert_admits_pins

ALL_OURS = {f"{part} is ours" for part in plugin.PARTS}
ASLEEP = "is vLLM's, because sleep mode or its allocator is on"
UNTUNED_MATRICES = {
    "experts is ours",
    "attention is ours",
    "linear is vLLM's, because no BF16 matrix has a tuned shape",
}
LOGS = {  # of each scenario in `vllm_engines.py`, `vllm_layers.py` and `vllm_audit.py`, with the number of its ranks
    "switched_off": (1, set()),
    "one_rank": (1, ALL_OURS),
    "tensor_parallel": (2, ALL_OURS),
    "expert_parallel": (2, {"experts is ours"}),
    "drafts": (1, {"attention is ours", "the draft model's attention is ours"}),
    "checkpoints": (1, {"experts is ours"}),
    "int4": (1, {"experts is ours"}),
    "int4_left_to_vllm": (1, set()),
    "activations": (1, set()),
    "padded_batches": (1, set()),
    "compiled_matrices": (1, set()),
    "features": (1, {f"experts {ASLEEP}", f"linear {ASLEEP}", "attention is ours"}),
    "audited_answers": (1, UNTUNED_MATRICES),
    "broken_answers": (1, UNTUNED_MATRICES),
    "audited_times": (1, UNTUNED_MATRICES),
    "audited_int4_weights": (1, UNTUNED_MATRICES),
    "audited_architectures": (1, set()),
}


def installed(name):
    if not (folder := Path(sys.prefix, name)).is_dir():
        pytest.skip(f"needs {name}; `make test` installs it")
    return folder


@pytest.fixture
def vllm():
    return installed("vllm-0.36.0")


@pytest.fixture
def transformers():
    return installed("transformers-5.27.1")


def test_vllm_answers_as_transformers_does_and_each_rank_logs_once_who_serves_each_part(vllm, transformers, tmp_path):
    printed = run_on_the_cpu("support.vllm_engines", tmp_path, *LOGS, path=(vllm, transformers))
    for scenario, (ranks, lines) in LOGS.items():
        log = re.search(f"scenario {scenario}\n(.*){scenario} holds", printed, re.DOTALL)[1]
        assert sorted(re.findall("MUSE_KERNELS_VLLM: (.*)", log)) == sorted([*lines] * ranks), scenario


def test_from_pretrained_loads_our_experts_and_answers_as_transformers_own_do(transformers, tmp_path):
    printed = run_on_the_cpu("support.transformers_models", tmp_path, path=(transformers,))
    assert re.findall(r"(\w+) holds", printed)[-1] == "refusals"


def test_the_kernels_extra_admits_whatever_vllm_pins(vllm):
    assert_admits_pins(next(importlib.metadata.distributions(name="vllm", path=[str(vllm)])))


def test_vllm_can_find_the_plugin_and_with_no_switch_it_imports_nothing():
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="muse_kernels")
    assert entry.load() is plugin.register
    code = "import sys, muse_kernels.servers.vllm as p; p.register(); assert not {'torch', 'vllm'} & set(sys.modules)"
    run_python("-c", code, MUSE_KERNELS_VLLM="")


def test_a_mistyped_switch_is_named(monkeypatch):
    monkeypatch.setenv("MUSE_KERNELS_VLLM", "moe")
    with pytest.raises(ValueError, match='MUSE_KERNELS_VLLM has "moe"; give "all", or any of experts, attention'):
        plugin.register()


def test_the_stored_digests_are_those_of_the_release_and_no_name_is_missing(vllm):
    found = RELEASES.digests_of(vllm / "vllm", names_in(plugin.modules_for(plugin.PARTS)))
    assert json.loads(RELEASES.digests.read_text()) == dict.fromkeys(plugin.VLLM_VERSIONS, found) and all(
        found.values()
    )


def test_a_vllm_that_changed_a_hooked_function_is_left_alone_and_the_log_names_it(vllm, tmp_path, monkeypatch, caplog):
    file, _ = RELEASES.locate(vllm / "vllm", plugin.WORKER_START)
    (copy := tmp_path / file.relative_to(vllm / "vllm")).parent.mkdir(parents=True)
    copy.write_text(file.read_text().replace("self.rank = rank", "self.rank = 0"))
    monkeypatch.setenv("MUSE_KERNELS_VLLM", "all")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__path__=[str(tmp_path)]))  # which has nothing to hook
    plugin.register()
    assert f"relies on: vllm.{plugin.WORKER_START}. Install vLLM 0.36.0." in caplog.text
