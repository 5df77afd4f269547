"""The machine that a run is made on."""

import importlib.metadata
import platform

import torch

from kernelproof.errors import InputError
from kernelproof.judge.host.smi import query_gpus
from kernelproof.records.base import Machine

HOPPER = (9, 0)


def hopper_device() -> torch.device:
    remedy = "`kernelproof judge --device cpu` checks a submission without one"
    if not torch.cuda.is_available():
        raise InputError(f"no CUDA GPU is visible to torch {torch.__version__}; {remedy}")
    if torch.cuda.get_device_capability() != HOPPER:
        fault = f"the {torch.cuda.get_device_name()} is not a Hopper GPU (H100 or H200)"
        raise InputError(f"{fault}, so a run on it is not comparable; {remedy}")
    return torch.device("cuda", torch.cuda.current_device())


def _triton_version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def fingerprint(device: torch.device) -> Machine:
    on_gpu = device.type == "cuda"
    return Machine(
        gpu=torch.cuda.get_device_name(device) if on_gpu else None,
        gpu_uuid=str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None,
        driver=next(iter(query_gpus("driver_version")), None) if on_gpu else None,
        cuda=torch.version.cuda,
        torch=torch.__version__,
        triton=_triton_version(),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
    )
