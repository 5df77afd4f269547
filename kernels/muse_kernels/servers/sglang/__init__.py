"""An SGLang plug-in that puts these kernels in the place of its own. It does nothing until it is asked to."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

SWITCH = "MUSE_KERNELS_SGLANG"
PARTS = ("linear", "experts", "attention", "layer")  # that "all" stands for
EVERY_PART = (*PARTS, "marlin", "gqa")  # these two are for other models, and must be named
WEIGHT_HOLDERS = ("linear", "experts", "layer", "marlin")
COPIES = "copies"  # a further word for the switch: SGLang's own matrices stay beside the packed ones
SGLANG_VERSIONS = ("0.5.23", "1.0.1")  # that `releases.json` describes


def switch_words() -> list[str]:
    words = os.environ.get(SWITCH, "").replace(",", " ").lower().split()
    if unknown := [word for word in words if word not in (*EVERY_PART, "all", COPIES)]:
        raise ValueError(f'{SWITCH} has "{unknown[0]}"; give "all", or any of {", ".join((*EVERY_PART, COPIES))}')
    return words


def chosen_parts() -> list[str]:
    words = switch_words()
    return [part for part in EVERY_PART if part in words or ("all" in words and part in PARTS)]


def modules_for(parts: Sequence[str]) -> list[ModuleType]:
    """Each has its `HOOKS`, and in `RELIES_ON` the other code of SGLang's that it reads from or stands in for."""
    names = ["startup", *parts]
    if any(part in WEIGHT_HOLDERS for part in parts):
        names.append("refusals")
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def register() -> None:
    """SGLang calls this in each of its processes, by way of the entry point."""
    if not (parts := chosen_parts()):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from muse_kernels.servers.sglang.releases import accepted_release, names_in

    modules = modules_for(parts)
    accepted_release(Path(next(iter(importlib.import_module("sglang").__path__))), names_in(modules))
    for module in modules:
        for target, hook in module.HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
