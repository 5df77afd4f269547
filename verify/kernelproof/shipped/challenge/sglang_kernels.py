"""Makes SGLang's kernel modules importable without its serving stack."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelproof.plugin.problem import Baseline, NotInstalled, OtherVersion
from kernelproof.shipped.challenge.settings import SGLANG_VERSION

PEER_VERSION = "1.0.1"  # ships the best public entry's MoE kernel

# These packages' __init__ files import the whole server. Registered bare, they skip those files,
# and the kernel modules inside them run unchanged.
BARE_PACKAGES = (
    "sgl_kernel",
    "sglang",
    "sglang.srt.layers.quantization",
    "sglang.srt.layers.moe",
    "sglang.srt.layers.moe.moe_runner",
    "sglang.srt.layers.moe.moe_runner.triton_utils",
)


def _bare(spec: ModuleSpec) -> ModuleType:
    """The package runs its __init__ after all if a submission asks it for a name from there."""
    package = importlib.util.module_from_spec(spec)
    words = set(re.findall(r"\b[A-Za-z]\w*", Path(spec.origin).read_text("utf-8") if spec.origin else ""))

    def complete(name: str) -> Any:
        if spec.loader and name in words and not PathFinder.find_spec(name, package.__path__):
            words.clear()
            spec.loader.exec_module(package)
            return getattr(package, name)
        raise AttributeError(f"module {spec.name!r} has no attribute {name!r}")

    vars(package)["__getattr__"] = complete
    return package


def builds_folder() -> Path:
    """Where SGLang keeps the kernels that it has compiled."""
    return Path(os.environ.get("SGLANG_JIT_CACHE_DIR") or "~/.cache/sglang/jit").expanduser()


def require(device: torch.device, version: str = SGLANG_VERSION) -> Baseline:
    if device.type != "cuda":
        raise NotInstalled("SGLang's kernels need a GPU")
    remedy = "`make baseline` installs it (docs/verifying.md)"
    try:
        found, kernels = (importlib.metadata.version(name) for name in ("sglang", "sglang-kernel"))
    except importlib.metadata.PackageNotFoundError:
        raise NotInstalled(f"SGLang {version} is not installed; {remedy}") from None
    if found != version:
        raise OtherVersion(f"SGLang {found} is installed where {version} is needed; {remedy}")
    for name in BARE_PACKAGES:
        if name not in sys.modules:
            if (spec := importlib.util.find_spec(name)) is None:
                raise NotInstalled(f"SGLang {version} lacks {name}; {remedy}")
            sys.modules[name] = _bare(spec)
    # Importing this replaces one of Triton's functions with one that a submission's kernels could not call.
    if version == SGLANG_VERSION:
        import triton

        original = triton.next_power_of_2
        importlib.import_module("sglang.srt.utils.common")
        triton.next_power_of_2 = original
    return Baseline(name="SGLang", version=version, libraries={"sglang-kernel": kernels, "torch": torch.__version__})
