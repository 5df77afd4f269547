"""Imports SGLang's real layers without the rest of a server. The packages that only a server needs get stand-ins."""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from unittest import mock

from kernelproof.judge.guards.witness import is_within

LAYERS = [
    "sglang.srt.models.muse_spark",
    "sglang.srt.layers.attention.flashattention_backend",
    "sglang.srt.layers.moe.fused_moe_triton",
    "sglang.srt.layers.moe.token_dispatcher.standard",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.managers.scheduler_components.weight_updater",
    "sglang.srt.plugins",
]
SERVER_ONLY = {
    "transformers",
    "torchvision",
    "sglang.srt.configs.deepseek_ocr",
    "sglang.srt.entrypoints",
    "sglang.srt.hf_transformers",
    "sglang.srt.parser",
    "sglang.srt.multimodal",
    "sglang.srt.function_call",
}


class _Absent(type):
    """Can be subclassed, called and asked for attributes while SGLang is imported, but not once it runs."""

    is_importing = True

    def __getattr__(cls, name):
        if name.startswith("__") or not _Absent.is_importing:
            raise AttributeError(name)
        return _absent(name)

    def __call__(cls, *arguments, **options):
        if not _Absent.is_importing:
            raise NotImplementedError(f"{cls.__name__} is a stand-in")
        is_decorator = len(arguments) == 1 and callable(arguments[0])
        return arguments[0] if is_decorator else _absent(cls.__name__)

    def __iter__(cls):
        return iter(())

    def __getitem__(cls, _):
        return cls

    def __setitem__(cls, *_):
        pass


def _absent(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name, (), {"__init_subclass__": classmethod(lambda *_, **__: None)})


def _kernel(name):
    if name.startswith("flash_"):
        raise AttributeError(name)  # so that the real module is imported
    return _absent(name)


def _config(name):
    """The package would import every model's configuration."""
    if not name[0].isupper():
        raise AttributeError(name)
    return _absent(name)


class _StandIns:
    def find_spec(self, name, *_):
        if is_within(name, SERVER_ONLY):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__, module.__version__ = _absent, "99.0"


@functools.cache
def import_layers():
    import torch._dynamo  # noqa: F401  (which must not meet a stand-in)

    sys.meta_path.insert(0, _StandIns())
    for name in ("sgl_kernel", "sglang"):
        if spec := importlib.util.find_spec(name):
            sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    if "sgl_kernel" in sys.modules:  # of which only FlashAttention is loaded
        sys.modules["sgl_kernel"].__getattr__ = _kernel
    sys.modules["sglang.srt.configs"] = importlib.util.module_from_spec(importlib.util.find_spec("sglang.srt.configs"))
    sys.modules["sglang.srt.configs"].__getattr__ = _config
    for name in LAYERS:
        while True:
            try:
                importlib.import_module(name)
                break
            except ModuleNotFoundError as missing:
                if (package := missing.name.partition(".")[0]) in {*SERVER_ONLY, "sglang"}:
                    raise
                SERVER_ONLY.add(package)
    _Absent.is_importing = False


def standing_in():
    return mock.patch.object(_Absent, "is_importing", True)


def load_plugin(switch="all", hooks=16):
    """Through SGLang's own loader, which logs a hook whose target is missing and carries on.

    `hooks` is the number that it should apply, besides those that refuse requests.
    """
    from sglang.srt import plugins

    from muse_kernels.servers.sglang import refusals

    os.environ.pop("MUSE_KERNELS_SGLANG", None)
    plugins.load_plugins()
    assert not plugins.HookRegistry._hooks, "installing the package must change nothing"
    os.environ["MUSE_KERNELS_SGLANG"], plugins._plugins_loaded = switch, False
    plugins.load_plugins()
    assert plugins.HookRegistry._patched == set(plugins.HookRegistry._hooks)
    assert len(plugins.HookRegistry._patched - {f"sglang.srt.{name}" for name in refusals.HOOKS}) == hooks
