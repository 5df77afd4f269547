"""The machine that a run is made on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch

from kernelproof.errors import InputError
from kernelproof.judge.gpus import driver_version
from kernelproof.judge.sandbox.environment import INSTRUCTION_LIMITS
from kernelproof.records.base import Machine, Processor

MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")  # of x86, and then of Arm
VECTOR_UNITS = re.compile("avx|amx|fma|f16c|neon|sve|sme|bf16|i8mm|dot|fp16")


def cuda_device(compute_capability: tuple[int, int] | None) -> torch.device:
    remedy = "`kernelproof judge --device cpu` checks a submission without one"
    if not torch.cuda.is_available():
        raise InputError(f"no CUDA GPU is visible to torch {torch.__version__}; {remedy}")
    if compute_capability not in (None, torch.cuda.get_device_capability()):
        needed = "a GPU of compute capability {}.{}".format(*compute_capability or ())
        raise InputError(f"the board needs {needed}, which the {torch.cuda.get_device_name()} is not; {remedy}")
    return torch.device("cuda", torch.cuda.current_device())


def _triton_version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _cpu_info() -> dict[str, str]:
    """Of the first core. Only Linux has it."""
    info = Path("/proc/cpuinfo")
    return dict(re.findall(r"^(.+?)\s*: (.+)", info.read_text().partition("\n\n")[0], re.M)) if info.exists() else {}


def _processor_name() -> str:
    return _cpu_info().get("model name") or torch.cpu.get_capabilities().get("cpu_name") or platform.machine()


def _processor() -> Processor:
    info, capabilities = _cpu_info(), torch.cpu.get_capabilities()
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return Processor(
        model=" ".join(info[field] for field in MODEL_FIELDS if field in info) or _processor_name(),
        instructions=sorted(name for name, has in capabilities.items() if has is True and VECTOR_UNITS.match(name)),
        limits={name: os.environ[name] for name in INSTRUCTION_LIMITS if name in os.environ},
        cores=len(usable_cores()),
        caches=[size.read_text().strip() for size in sorted(caches)],
    )


def fingerprint(device: torch.device) -> Machine:
    on_gpu = device.type == "cuda"
    return Machine(
        gpu=torch.cuda.get_device_name(device) if on_gpu else None,
        gpu_uuid=str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None,
        cpu=_processor_name(),
        processor=_processor(),
        driver=driver_version() if on_gpu else None,
        cuda=torch.version.cuda,
        torch=torch.__version__,
        triton=_triton_version(),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
    )


def seed_torch(seed: int) -> None:
    """So that a problem gets the same weights in every process, even if it draws them from torch's own generator."""
    torch.manual_seed(seed)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
