"""The adapter inside SGLang's real classes. `make test` installs SGLang's sources in `.venv/sglang` for this."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import pytest

from muse_kernels import sglang_adapter
from support.interpreted import run_python

SOURCES = [] if importlib.util.find_spec("sglang") else [Path(sys.prefix, "sglang")]
needs_sglang = pytest.mark.skipif(not all(map(Path.is_dir, SOURCES)), reason="needs SGLang; `make test` installs it")


@needs_sglang
def test_the_hooks_find_their_targets_and_attention_is_right_under_the_interpreter():
    printed = run_python(
        "-m", "support.sglang_calls", "cpu", "linear", "attention", path=SOURCES, CUDA_VISIBLE_DEVICES=""
    )
    assert "linear holds" in printed and "attention holds" in printed


@needs_sglang
@pytest.mark.gpu
@pytest.mark.parametrize("part", sglang_adapter.PARTS)
def test_each_hook_agrees_with_the_function_that_it_replaces(part):
    assert f"{part} holds" in run_python("-m", "support.sglang_calls", "cuda", part, path=SOURCES)


def test_sglang_can_find_the_plugin_and_loading_it_imports_no_torch():
    (entry,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="muse_kernels")
    assert entry.load() is sglang_adapter.register
    run_python("-c", "import sys, muse_kernels.sglang_adapter as a; a.register(); assert 'torch' not in sys.modules")


@pytest.mark.parametrize(
    ("switch", "parts"), [("", []), ("all", sglang_adapter.PARTS), ("Experts, linear", ["linear", "experts"])]
)
def test_the_switch_chooses_the_parts(monkeypatch, switch, parts):
    monkeypatch.setenv("MUSE_KERNELS_SGLANG", switch)
    assert sglang_adapter.chosen_parts() == list(parts)


def test_a_mistyped_switch_and_another_sglang_are_named(monkeypatch):
    monkeypatch.setenv("MUSE_KERNELS_SGLANG", "moe")
    with pytest.raises(ValueError, match='has "moe"'):
        sglang_adapter.register()
    monkeypatch.setenv("MUSE_KERNELS_SGLANG", "all")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.0.1")
    with pytest.raises(RuntimeError, match=r"not 1\.0\.1"):
        sglang_adapter.register()
