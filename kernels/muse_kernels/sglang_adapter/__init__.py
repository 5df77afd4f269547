"""An SGLang plug-in that puts these kernels in the place of its own. It does nothing until it is asked to.

Each hook hands whatever it does not serve to SGLang's original function.
"""

import importlib
import importlib.metadata
import os

SWITCH = "MUSE_KERNELS_SGLANG"
PARTS = ("linear", "experts", "attention")
SGLANG_VERSION = "0.5.23"  # the hooks read its internals, so another version could be wrong without a sign


def chosen_parts() -> list[str]:
    words = os.environ.get(SWITCH, "").replace(",", " ").lower().split()
    if unknown := [word for word in words if word not in (*PARTS, "all")]:
        raise ValueError(f'{SWITCH} has "{unknown[0]}"; give "all", or any of {", ".join(PARTS)}')
    return [part for part in PARTS if part in words or "all" in words]


def register() -> None:
    """SGLang calls this in each of its processes, by way of the entry point."""
    if not (parts := chosen_parts()):
        return
    if (version := importlib.metadata.version("sglang")) != SGLANG_VERSION:
        raise RuntimeError(f"{SWITCH} needs SGLang {SGLANG_VERSION}, not {version}; its own kernels stay in place")
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for part in parts:
        for target, hook in importlib.import_module(f"{__name__}.{part}").HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
