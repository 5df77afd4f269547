"""A runner's state, and the requests that every runner serves.

A request is a function that takes the `Runner` first. The worker names it, and gets back what it returns.
"""

import ctypes
import operator
import os
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kernelproof.judge import driver
from kernelproof.judge.link import blocks
from kernelproof.judge.link.marks import Marks
from kernelproof.judge.link.replies import Loaded, NeedsRoom, Reply
from kernelproof.judge.link.tensors import NODE, Place, aligned, block_name, described, plain_tensors, span_bytes
from kernelproof.judge.worker import interpreter
from kernelproof.judge.worker.machine import cuda_device, synchronize

if TYPE_CHECKING:
    from kernelproof.judge.runner.contestant import Contestant

OUTPUTS = "outputs"
TENSOR = torch._C.TensorBase  # whose methods an attribute of a tensor cannot hide


class Runner:
    device: torch.device
    marks: Marks
    call: Callable[..., Any]  # as `Contestant.call`

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.sources: list[Path] = []  # of its submission
        self.is_sandboxed = False
        self.contestant: Contestant | None = None
        self.blocks: dict[str, torch.Tensor] = {}
        self.kept: dict[str, Any] = {}  # what a protocol keeps from one request to the next

    def reply(self, reply: Reply) -> None:
        self.connection.send_bytes(reply.model_dump_json().encode())

    def loaded(self) -> Loaded:
        loaded = self.contestant.newly_loaded() if self.contestant else Loaded()
        has_asked_for_it = self.contestant and self.device.type == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
        loaded.has_interpreted = interpreter.has_launched() or bool(has_asked_for_it)
        return loaded

    def _outbox(self, device_type: str, size: int) -> int:
        """The address of a block of at least that size."""
        name = block_name(OUTPUTS, device_type)
        if name not in self.blocks or self.blocks[name].numel() < size:
            self.reply(NeedsRoom(device_type=device_type, size=max(size, 1)))  # type: ignore[arg-type]
            map_block(self, name, device_type, int(self.connection.recv_bytes()))
        return self.blocks[name].data_ptr()

    def copy_out(self, output: Any) -> list[int]:
        """Copies an output's tensors to where the worker reads them, and gives their offsets there.

        The copies are raw, because a submission can replace torch's operators with ones that finish its work.
        """
        copies: dict[str, list[tuple[int, int, int]]] = {"cuda": [], "cpu": []}  # the offset, the source and the size
        ends, offsets = {"cuda": 0, "cpu": 0}, []
        with torch._C.DisableTorchFunction():
            for tensor in plain_tensors(output):
                kind = "cuda" if tensor.is_cuda else "cpu"
                size = span_bytes(tensor.shape, TENSOR.stride(tensor), tensor.itemsize)
                offsets.append(ends[kind])
                copies[kind].append((ends[kind], TENSOR.data_ptr(tensor), size))
                ends[kind] += aligned(size)
            starts = {kind: self._outbox(kind, end) for kind, end in ends.items() if copies[kind]}
        for offset, source, size in copies["cuda"]:
            if size:
                stream = torch._C._cuda_getCurrentRawStream(self.device.index)
                driver.call("cuMemcpyDtoDAsync", starts["cuda"] + offset, source, size, stream)
        if self.device.type == "cuda":
            torch._C._cuda_synchronize()
        for offset, source, size in copies["cpu"]:
            ctypes.memmove(starts["cpu"] + offset, source, size)
        return offsets

    def describe(self, output: Any, offsets: list[int]) -> Any:
        left = iter(offsets)
        with torch._C.DisableTorchFunction():
            node = described(output, lambda x: Place.of(x, block_name(OUTPUTS, x.device.type), next(left)))
        return NODE.dump_python(node, mode="json")

    def hand_over(self, output: Any) -> Any:
        return self.describe(output, self.copy_out(output))

    def serve_rival(self, call: Callable[[Any], Any]) -> None:
        """A baseline or a peer is called as a submission is, but under no guard."""
        self.call = lambda data, around=operator.call: around(lambda: call(data))


def open_device(runner: Runner, on_cpu: bool) -> None:
    runner.device = torch.device("cpu") if on_cpu else cuda_device(None)
    synchronize(runner.device)  # which makes the context that the driver's own calls need, and loads no kernel


def map_marks(runner: Runner) -> None:
    runner.marks = Marks(descriptor := reduction.recv_handle(runner.connection))
    os.close(descriptor)


def map_block(runner: Runner, name: str, device_type: str, size: int) -> None:
    """The block that it replaces stays mapped on the GPU, since the submission may still hold tensors in it."""
    descriptor = reduction.recv_handle(runner.connection)
    with torch._C.DisableTorchFunction():
        runner.blocks[name] = blocks.mapped(device_type, descriptor, size)
    os.close(descriptor)


def unmap_block(runner: Runner, name: str) -> None:
    blocks.unmap(runner.blocks.pop(name))
