"""The machine that a run is made on."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from kernelproof.errors import InputError
from kernelproof.judge.gpus import driver_version
from kernelproof.records.base import Machine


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


def _processor() -> str:
    """Only Linux gives the model's name, and only on some architectures."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return model[1] if model else platform.machine()


def fingerprint(device: torch.device) -> Machine:
    on_gpu = device.type == "cuda"
    return Machine(
        gpu=torch.cuda.get_device_name(device) if on_gpu else None,
        gpu_uuid=str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None,
        cpu=_processor(),
        driver=driver_version() if on_gpu else None,
        cuda=torch.version.cuda,
        torch=torch.__version__,
        triton=_triton_version(),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
    )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
