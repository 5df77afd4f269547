"""Prepared weights as an operator takes them: a list of tensors, and a string that says what they are."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors
import torch
from safetensors.torch import save_file

from muse_kernels.api.saved import Saved
from muse_kernels.layer.boundary import Boundary
from muse_kernels.layer.decoder import LayerWeights
from muse_kernels.layer.routing import Routing
from muse_kernels.moe.general import PlanarExperts
from muse_kernels.moe.general_layout import PlanarMatrices
from muse_kernels.moe.layout import StreamMatrices, WeightFormat
from muse_kernels.moe.problem import Activation, PostNorm
from muse_kernels.moe.stream.weights import StreamExperts
from muse_kernels.projections.blocks import Blocks
from muse_kernels.projections.linear import LinearWeight, linear_from_rows

FILE_FORMATS = ("1", "2")  # the last is written
# Files of format 1 hold that string, so these classes keep their names, and a field's old name must be listed.
RECORDS = (
    *(Blocks, LinearWeight, PostNorm, PlanarMatrices, PlanarExperts, StreamMatrices, StreamExperts),
    *(Activation, WeightFormat, Boundary, Routing, LayerWeights),
)
RENAMED_FIELDS = {"bands": "packed"}
_BY_NAME: dict[str, Callable[..., Any]] = {record.__name__: record for record in RECORDS} | {"dict": dict}
_parsed = functools.cache(json.loads)


def _described(node: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(node, torch.Tensor):
        tensors.append(node.detach().contiguous())
        return [len(tensors) - 1, str(node.dtype), list(node.shape)]
    if isinstance(node, tuple | dict):
        fields = node if isinstance(node, dict) else node._asdict()  # type: ignore[attr-defined]
        return {"": type(node).__name__} | {name: _described(value, tensors) for name, value in fields.items()}
    return node


def _rebuilt(node: Any, tensors: Sequence[torch.Tensor], records: dict[str, Callable[..., Any]]) -> Any:
    if isinstance(node, list):
        index, *form = node
        if [str(tensors[index].dtype), list(tensors[index].shape)] != form:
            raise ValueError("weights are not as they were prepared")
        return tensors[index]
    if isinstance(node, dict):
        fields = {name: _rebuilt(value, tensors, records) for name, value in node.items() if name}
        return records[node[""]](**{RENAMED_FIELDS.get(name) or name: value for name, value in fields.items()})
    return node


def flattened(**parts: Any) -> tuple[list[torch.Tensor], str]:
    """Gives the weights and the layout that `unpacked` takes."""
    tensors: list[torch.Tensor] = []
    return tensors, json.dumps(_described(parts, tensors))


def unpacked(weights: Sequence[torch.Tensor], layout: str) -> dict[str, Any]:
    return _rebuilt(_parsed(layout), weights, _BY_NAME)


def _from_format_1(tensors: dict[str, torch.Tensor], layout: str) -> dict[str, Any]:
    """Its dense matrices are packed again from their rows, as those of later formats are."""
    records = _BY_NAME | {
        LinearWeight.__name__: lambda rows, **_: linear_from_rows(rows),
        StreamExperts.__name__: lambda scale_bytes, **rest: StreamExperts(form=WeightFormat(scale_bytes), **rest),
    }
    return _rebuilt(json.loads(layout), [tensors[str(index)] for index in range(len(tensors))], records)


def open_safetensors(path: Path, device: torch.device | str) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")
    try:
        return safetensors.safe_open(path, "pt", device=str(device))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: not a safetensors file: {error}") from None


def _forms(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}


class PreparedModule(torch.nn.Module):
    """Its weights are buffers, so it moves between devices like any module."""

    KIND: ClassVar[str]
    layout: str

    def _hold(self, **parts: Any) -> None:
        torch.nn.Module.__init__(self)
        tensors, self.layout = flattened(**parts)
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"packed_{index}", tensor)

    def _weights(self) -> list[torch.Tensor]:
        return list(self._buffers.values())  # type: ignore[arg-type]

    def _parts(self) -> dict[str, Any]:
        return unpacked(self._weights(), self.layout)

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`model.to(torch.bfloat16)` must not round what has been packed, so only a change of device gets through."""
        return super()._apply(lambda tensor: tensor.to(convert(tensor.new_empty(0)).device), recurse)

    def _put(self, saved: Saved) -> None:
        raise NotImplementedError

    @classmethod
    def _take(cls, saved: Saved) -> dict[str, Any]:
        """The parts to hold."""
        raise NotImplementedError

    @classmethod
    def _parts_in(cls, tensors: dict[str, torch.Tensor], about: dict[str, str]) -> dict[str, Any]:
        if about["muse_kernels"] == "1":
            return _from_format_1(tensors, about["layout"])
        if _forms(tensors) != json.loads(about["tensors"]):  # the kernels trust these sizes
            raise ValueError("tensors are not as they were saved")
        return cls._take(Saved(tensors, json.loads(about["settings"])))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one safetensors file. An earlier file of that name stays whole if this fails."""
        path = Path(path)
        if not path.parent.is_dir():
            raise FileNotFoundError(f"{path.parent}: no such folder")
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        self._put(saved := Saved({}, {}))
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in saved.tensors.items()}
        about = {"settings": json.dumps(saved.settings), "tensors": json.dumps(_forms(tensors))}
        try:
            save_file(tensors, partial, {"muse_kernels": FILE_FORMATS[-1], "kind": self.KIND, **about})
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cuda") -> Self:
        with open_safetensors(Path(path), device) as file:
            about = file.metadata() or {}
            if "muse_kernels" not in about:
                raise ValueError(f"{path}: was not written by `{cls.KIND}.save`")
            if (found := about["muse_kernels"]) not in FILE_FORMATS:
                raise ValueError(f"{path}: has format {found}; this muse_kernels reads up to {FILE_FORMATS[-1]}")
            if about.get("kind") != cls.KIND:
                raise ValueError(f"{path}: holds the module {about.get('kind')}, not {cls.KIND}")
            try:
                parts = cls._parts_in({name: file.get_tensor(name) for name in file.keys()}, about)  # noqa: SIM118
            except (ValueError, LookupError, TypeError, safetensors.SafetensorError):
                raise ValueError(f"{path}: is damaged: its tensors are not those that it describes") from None
        module = cls.__new__(cls)
        module._hold(**parts)
        return module
