"""The memory that a submission works on: poisoned before it is written, with a guard band on either side."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

from kernelproof.judge.guards.violation import Violation

GUARD_BYTES = 4096
GUARD = 0xA5
POISON = 0xFF  # NaN in every floating-point type, and -1 in every signed integer
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
FILLED = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full")

Allocate = Callable[[int, torch.device], torch.Tensor]  # gives that many bytes


def cloned(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.clone, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copy_into(targets: Any, values: Any) -> None:
    """Copies each tensor that both trees have at the same place."""
    found = dict(tree_flatten_with_path(values)[0])
    for path, target in tree_flatten_with_path(targets)[0]:
        if isinstance(target, torch.Tensor) and isinstance(found.get(path), torch.Tensor):
            target.copy_(found[path])


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """With one more axis, for the parts of a complex number."""
    parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor[..., None]
    return parts.view(INTEGERS[parts.element_size()])


def span(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from a tensor's first element to its last, gaps included."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((elements,), (1,)).view(torch.uint8)


@torch.inference_mode()  # in which the submission may have made its output
def poison(output: Any) -> None:
    for tensor in tensors_in(output):
        plain = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
        raw = bits(plain._neg_view() if plain.is_neg() else plain)
        raw.fill_(POISON if raw.dtype == torch.uint8 else -1)


def checksum(tensor: torch.Tensor) -> int:
    content = span(tensor)
    is_whole = len(content) % 8 == 0 and content.storage_offset() % 8 == 0
    return int((content.view(torch.int64) if is_whole else content).sum())


def guarded_bytes(tensor: torch.Tensor) -> int:
    return len(span(tensor)) + 2 * GUARD_BYTES


def _privately(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


class GuardBands:
    def __init__(self, allocate: Allocate = _privately) -> None:
        self.allocate = allocate
        self.bands: list[tuple[str, torch.Tensor]] = []

    def copy(self, tensor: torch.Tensor, name: str, is_written: bool = True) -> torch.Tensor:
        """With the same strides, and a storage that ends where the bands begin."""
        content = span(tensor)
        whole = self.allocate(guarded_bytes(tensor), tensor.device)
        self.bands += [(name, band.fill_(GUARD)) for band in (whole[:GUARD_BYTES], whole[-GUARD_BYTES:])]
        start = whole.storage_offset() + GUARD_BYTES
        inside = whole.untyped_storage()[start : start + len(content)]
        guarded = tensor.new_empty(0).set_(inside, 0, tensor.shape, tensor.stride())
        if is_written:
            span(guarded).copy_(content)
        else:
            span(guarded).fill_(POISON)
        return guarded

    def require_untouched(self) -> None:
        if self.bands and (torch.stack([band for _, band in self.bands]) != GUARD).any():
            name = next(name for name, band in self.bands if (band != GUARD).any())
            raise Violation("guard bands", f"it wrote outside {name}")


class GuardedAllocations(TorchDispatchMode):
    """Inside, the buffers that a submission allocates get guard bands, and poison if it has not asked for a value."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.bands = device, GuardBands()
        self.namespaces: set[str] = set()  # of the operators that were called

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would refuse to run in here

    def around(self, call: Callable[[], Any]) -> Any:
        with self:
            return call()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.namespaces.add(operator.namespace)
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        is_buffer = name in UNWRITTEN + FILLED and type(result) is torch.Tensor and "out" not in (kwargs or {})
        if is_buffer and result.device == self.device and result.layout == torch.strided and result.numel():
            return self.bands.copy(result, f"a buffer of shape {list(result.shape)}", is_written=name in FILLED)
        return result
