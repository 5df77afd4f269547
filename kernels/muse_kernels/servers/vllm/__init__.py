"""A vLLM plug-in that puts these kernels in the place of its own. It does nothing until it is asked to."""

import functools
import importlib
import logging
import pkgutil
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from muse_kernels.servers.switch import Switch

SWITCH = "MUSE_KERNELS_VLLM"
PARTS = ("experts", "attention", "linear")
WEIGHT_HOLDERS = ("experts", "linear")
VLLM_VERSIONS = ("0.36.0",)  # that `releases.json` describes
VLLM = Switch(SWITCH, "vLLM", "vllm.muse_kernels", PARTS)  # vLLM prints only the loggers under its own
WORKER_START = "v1.worker.worker_base.WorkerBase.__init__"


def modules_for(parts: Sequence[str]) -> list[ModuleType]:
    """Each has its `HOOKS`, and in `RELIES_ON` the other code of vLLM's that it reads from or stands in for."""
    names = ["startup", "compile_cache", *parts]
    if any(part in WEIGHT_HOLDERS for part in parts):
        names.append("refusals")
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def _wrap(target: str, hook: Callable[..., Any]) -> None:
    """The hook is given the original function, and then that function's arguments."""
    owner_name, _, name = f"vllm.{target}".rpartition(".")
    original = getattr(owner := pkgutil.resolve_name(owner_name), name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    setattr(owner, name, wrapped)


def _is_accepted(names: list[str]) -> bool:
    from muse_kernels.servers.vllm.releases import RELEASES

    if refusal := RELEASES.refusal(names):
        logging.getLogger(VLLM.logger).warning(refusal)
    return not refusal


@functools.cache
def _hook_this_worker() -> None:
    from muse_kernels.servers.releases import names_in

    if _is_accepted(names_in(modules := modules_for(VLLM.chosen_parts()))):
        for module in modules:
            for target, hook in module.HOOKS.items():
                _wrap(target, hook)


def _start_worker(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    original(*arguments, **options)
    _hook_this_worker()


def register() -> None:
    """vLLM calls this in each of its processes, by way of the entry point. Only a worker goes on to import kernels."""
    if VLLM.chosen_parts() and _is_accepted([WORKER_START]):
        from muse_kernels.servers.vllm.compile_cache import declare_switch

        declare_switch()
        _wrap(WORKER_START, _start_worker)
