"""An SGLang plug-in that puts these kernels in the place of its own. It does nothing until it is asked to."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from muse_kernels.servers.switch import Switch

SWITCH = "MUSE_KERNELS_SGLANG"
MUSE_SPARK_PARTS = ("experts", "attention", "layer")
OTHER_MODELS_PARTS = ("marlin", "gqa")
PARTS = ("linear", *MUSE_SPARK_PARTS, *OTHER_MODELS_PARTS)
WEIGHT_HOLDERS = ("linear", "experts", "layer", "marlin")
SGLANG_VERSIONS = ("0.5.23", "1.0.1")  # that `releases.json` describes
SGLANG = Switch(SWITCH, "SGLang", "muse_kernels", PARTS)


def modules_for(parts: Sequence[str]) -> list[ModuleType]:
    """Each has its `HOOKS`, and in `RELIES_ON` the other code of SGLang's that it reads from or stands in for."""
    names = ["startup", *parts]
    if any(part in WEIGHT_HOLDERS for part in parts):
        names.append("refusals")
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def register() -> None:
    """SGLang calls this in each of its processes, by way of the entry point."""
    if not (parts := SGLANG.chosen_parts()):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from muse_kernels.servers.releases import names_in
    from muse_kernels.servers.sglang.releases import RELEASES

    modules = modules_for(parts)
    if refusal := RELEASES.refusal(names_in(modules)):
        raise RuntimeError(refusal)  # which SGLang logs
    for module in modules:
        for target, hook in module.HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
