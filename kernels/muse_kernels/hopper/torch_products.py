"""A product that a call leaves to cuBLAS, made again in that call's replay."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Each writes to memory that it is given, and autocast leaves it alone.
REPLAYED_PRODUCTS = torch.ops.aten.mm.out, torch.ops.aten.addmm.out, torch.ops.aten.addmm_.default
KEPT_ADDRESSES = 256  # of each tensor. Every layer of a model has its own weights, and torch reuses the other memory.


class TorchProduct(NamedTuple):
    earlier_launches: int  # of the library's own kernels, in the same call
    function: Any
    operands: tuple[torch.Tensor, ...]
    options: dict[str, Any]  # among which may be `out`

    def tensors(self) -> list[torch.Tensor]:
        return [*self.operands, *([self.options["out"]] if "out" in self.options else [])]


def _movable(tensor: torch.Tensor) -> Callable[[int], torch.Tensor]:
    """Gives a function that makes a tensor like this one at an address, without owning the memory."""
    dtype, device, shape, strides = tensor.dtype, tensor.device, tensor.shape, tensor.stride()
    size = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize

    @functools.lru_cache(maxsize=KEPT_ADDRESSES)
    @torch.inference_mode(False)  # or only a call in that mode could write to it
    def at(address: int) -> torch.Tensor:
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    return at


class ProductReplay:
    def __init__(self, product: TorchProduct, values: ctypes.Array[ctypes.c_int64], slots: list[int]) -> None:
        """Before each call, those slots of `values` get the addresses of the product's tensors."""
        self.function, self.values = product.function, values
        self.places = list(zip(map(_movable, product.tensors()), slots, strict=True))
        self.has_out = "out" in product.options
        self.options = {name: value for name, value in product.options.items() if name != "out"}

    def __call__(self) -> None:
        tensors = [at(self.values[slot]) for at, slot in self.places]
        out = {"out": tensors.pop()} if self.has_out else {}
        self.function(*tensors, **out, **self.options)
