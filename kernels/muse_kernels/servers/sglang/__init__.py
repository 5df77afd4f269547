"""An SGLang plug-in that puts these kernels in the place of its own. It does nothing until it is asked to."""

import importlib
import importlib.metadata
import os

SWITCH = "MUSE_KERNELS_SGLANG"
PARTS = ("linear", "experts", "attention", "layer")  # that "all" stands for
EVERY_PART = (*PARTS, "marlin", "gqa")  # these two are for other models, and must be named
COPIES = "copies"  # a further word for the switch: SGLang's own matrices stay beside the packed ones
SGLANG_VERSIONS = ("0.5.23", "1.0.1")  # the hooks read their internals, so another could be wrong without a sign


def switch_words() -> list[str]:
    words = os.environ.get(SWITCH, "").replace(",", " ").lower().split()
    if unknown := [word for word in words if word not in (*EVERY_PART, "all", COPIES)]:
        raise ValueError(f'{SWITCH} has "{unknown[0]}"; give "all", or any of {", ".join((*EVERY_PART, COPIES))}')
    return words


def chosen_parts() -> list[str]:
    words = switch_words()
    return [part for part in EVERY_PART if part in words or ("all" in words and part in PARTS)]


def register() -> None:
    """SGLang calls this in each of its processes, by way of the entry point."""
    if not (parts := chosen_parts()):
        return
    if (version := importlib.metadata.version("sglang")) not in SGLANG_VERSIONS:
        known = " or ".join(SGLANG_VERSIONS)
        raise RuntimeError(f"{SWITCH} needs SGLang {known}, not {version}; its own kernels stay in place")
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    modules = [importlib.import_module(f"{__name__}.{name}") for name in ("startup", *parts)]
    for module in modules:
        for target, hook in module.HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
