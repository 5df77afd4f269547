"""Keeps the graphs that vLLM compiles with our parts apart from all others.

vLLM finds a compiled model on disk by its configuration and its own environment variables, and checks no guard when it
loads one. A graph from a start without us would read matrices that we have freed.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from muse_kernels.servers.vllm import SWITCH

_CHANGES = hashlib.sha256()


def note_change(description: str) -> None:
    """Of something that `torch.compile` will trace. Models are loaded before any is compiled."""
    _CHANGES.update(f"{description}\n".encode())


def declare_switch() -> None:
    """vLLM hashes what each variable's function gives. It also hands the variables of these names to Ray's workers."""
    from vllm import envs

    envs.environment_variables[SWITCH] = _CHANGES.hexdigest


HOOKS: dict[str, Callable[..., Any]] = {}
RELIES_ON = ("envs.compile_factors", "compilation.caching.compute_env_and_config_hashes")
