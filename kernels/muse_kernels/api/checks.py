"""The kernels trust their arguments, so these are checked first. Every error names the argument."""

from collections.abc import Sequence
from typing import Any

import torch

from muse_kernels.hopper.interpreter import is_interpreter_sound
from muse_kernels.hopper.launch import INTERPRETED

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
HOPPER = (9, 0)
VECTOR_BYTES = 16

Dtypes = torch.dtype | tuple[torch.dtype, ...]
Shape = Sequence[int | str]  # a name stands for any size


def require_tensor(name: str, value: Any, dtypes: Dtypes, shape: Shape, device: torch.device | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(value).__name__}")
    allowed = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if value.dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {value.dtype}")
    if value.dim() != len(shape) or any(
        type(due) is int and size != due for size, due in zip(value.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, not {value.device}")


def require_weight(name: str, value: Any, dtypes: Dtypes, shape: Shape, device: torch.device | None = None) -> None:
    require_tensor(name, value, dtypes, shape, device)
    if not value.numel():
        raise ValueError(f"{name} is empty: its shape is {list(value.shape)}")


def require_input(
    name: str, value: Any, dtypes: Dtypes, shape: Shape, device: torch.device, is_read_in_vectors: bool = False
) -> None:
    require_tensor(name, value, dtypes, shape, device)
    if not value.is_contiguous():
        raise ValueError(f"{name} must be contiguous, but its strides are {list(value.stride())}")
    if is_read_in_vectors and value.data_ptr() % VECTOR_BYTES:
        raise ValueError(f"{name} must start at a multiple of {VECTOR_BYTES} bytes; clone it")


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy if the kernels could not read its rows in whole aligned vectors."""
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def require_count(name: str, value: Any, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def interpreter_obstacle() -> str | None:
    if INTERPRETED and not is_interpreter_sound():
        return "TRITON_INTERPRET is set, and Triton's interpreter gets BF16 wrong; unset it and use a Hopper GPU"
    return None


def can_run_on(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == HOPPER if device.type == "cuda" else bool(INTERPRETED)


def require_hopper(name: str, device: torch.device) -> None:
    if obstacle := interpreter_obstacle():
        raise RuntimeError(obstacle)
    if not can_run_on(device):
        found = f"the {torch.cuda.get_device_name(device)}" if device.type == "cuda" else device
        raise ValueError(f"{name} must be on a Hopper GPU (H100 or H200), not on {found}")
