"""Tensors cross between processes as their places in the blocks that both have mapped."""

import collections
import io
import math
import pickle
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, TypeAdapter

Blocks = Mapping[str, torch.Tensor]  # by their names, such as "inputs on cuda"
ALIGNMENT = 512  # as torch's own allocators give
Count = Annotated[int, Field(ge=0, lt=2**62)]


def block_name(purpose: str, device_type: str) -> str:
    return f"{purpose} on {device_type}"


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def span_bytes(shape: tuple[int, ...], stride: tuple[int, ...], itemsize: int) -> int:
    """From a tensor's first element to its last, gaps included."""
    last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return (last + 1) * itemsize if math.prod(shape) else 0


class Place(BaseModel):
    kind: Literal["tensor"] = "tensor"
    block: str
    offset: Count
    shape: tuple[Count, ...]
    stride: tuple[Count, ...]
    dtype: str
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, block: str, offset: int) -> "Place":
        form = {"shape": tuple(tensor.shape), "stride": tensor.stride(), "dtype": str(tensor.dtype).split(".")[1]}
        return cls(block=block, offset=offset, is_conj=tensor.is_conj(), is_neg=tensor.is_neg(), **form)  # type: ignore[arg-type]

    def torch_dtype(self) -> torch.dtype:
        if not isinstance(dtype := getattr(torch, self.dtype, None), torch.dtype):
            raise ValueError("no such type")
        return dtype

    def tensor(self, blocks: Blocks) -> torch.Tensor:
        """Its storage ends where it does. Raises ValueError if the block has no such place."""
        if self.block not in blocks:
            raise ValueError("no such block")
        dtype = self.torch_dtype()
        block, end = blocks[self.block], self.offset + span_bytes(self.shape, self.stride, dtype.itemsize)
        if end > len(block) or self.offset % dtype.itemsize:
            raise ValueError("it lies outside its block")
        storage = block.untyped_storage()[self.offset : end]
        tensor = torch.empty(0, dtype=dtype, device=block.device).set_(storage, 0, self.shape, self.stride)
        tensor = tensor.conj() if self.is_conj else tensor
        return tensor._neg_view() if self.is_neg else tensor


def place_in(blocks: Blocks, tensor: torch.Tensor) -> Place | None:
    for name, block in blocks.items():
        if block.device == tensor.device and 0 <= (offset := tensor.data_ptr() - block.data_ptr()) < len(block):
            return Place.of(tensor, name, offset)
    return None


def pickled(request: object, blocks: Blocks) -> bytes:
    """A tensor in one of the blocks is sent as its place, without its values."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            place = place_in(blocks, value) if isinstance(value, torch.Tensor) else None
            return place.model_dump_json() if place else None

    Pickler(buffer := io.BytesIO()).dump(request)
    return buffer.getvalue()


def unpickled(request: bytes, blocks: Blocks) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: str) -> torch.Tensor:
            return Place.model_validate_json(place).tensor(blocks)

    with torch._C.DisableTorchFunction():
        return Unpickler(io.BytesIO(request)).load()


class Container(BaseModel):
    kind: Literal["list", "tuple", "dict"]
    items: list["Node"]  # a dict's are its keys and values in turn
    fields: list[str] | None = None  # of a named tuple


class Scalar(BaseModel):
    kind: Literal["scalar"] = "scalar"
    value: bool | int | str | None


class Number(BaseModel):
    kind: Literal["float"] = "float"
    text: str  # because JSON has no infinity


class Other(BaseModel):
    """Only its type's name crosses, which is all that a check needs to refuse it."""

    kind: Literal["other"] = "other"
    name: str


Node = Annotated[Place | Container | Scalar | Number | Other, Field(discriminator="kind")]
Container.model_rebuild()
NODE: TypeAdapter[Node] = TypeAdapter(Node)


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and (value.is_cuda or value.is_cpu)


def _parts(value: Any) -> list[Any] | None:
    """Of a container, by its base class's own methods, so that none of a subclass's code runs."""
    if issubclass(type(value), dict):
        return [part for pair in dict.items(value) for part in pair]
    base = next((base for base in (tuple, list) if issubclass(type(value), base)), None)
    return list(base.__iter__(value)) if base else None


def plain_tensors(output: Any) -> list[torch.Tensor]:
    """In the order in which `described` asks for their places."""
    if _is_plain(output):
        return [output]
    return [tensor for part in _parts(output) or () for tensor in plain_tensors(part)]


def described(output: Any, place: Callable[[torch.Tensor], Place]) -> Node:
    """What a submission has returned, as data that is safe to read."""
    if _is_plain(output):
        return place(output)
    if (parts := _parts(output)) is not None:
        kind = "dict" if isinstance(output, dict) else "list" if isinstance(output, list) else "tuple"
        items, fields = [described(part, place) for part in parts], getattr(type(output), "__match_args__", None)
        return Container(kind=kind, items=items, fields=fields)  # type: ignore[arg-type]
    if isinstance(output, float):
        return Number(text=repr(float(output)))
    if output is None or isinstance(output, bool | int | str):
        return Scalar(value=output)
    is_odd_tensor = type(output) is torch.Tensor
    return Other(name=f"{output.layout} tensor on {output.device}" if is_odd_tensor else type(output).__name__)


def rebuilt(node: Node, tensor: Callable[[Place], torch.Tensor]) -> Any:
    match node:
        case Place():
            return tensor(node)
        case Scalar():
            return node.value
        case Number():
            return float(node.text)
        case Other():
            return type(node.name, (), {})()
    items = [rebuilt(item, tensor) for item in node.items]
    if node.kind == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    if node.fields is not None:
        return collections.namedtuple("Output", node.fields)(*items)
    return items if node.kind == "list" else tuple(items)
