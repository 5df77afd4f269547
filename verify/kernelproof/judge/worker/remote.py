"""A runner, as the worker sees it. It is stopped whenever it is not being asked, so it can disturb nobody's time."""

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any, NoReturn

import torch
from pydantic import ValidationError

from kernelproof.judge.failed import cause_of_death
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import GuardBands, guarded_bytes, tensors_in
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.link import blocks
from kernelproof.judge.link.faults import Ended
from kernelproof.judge.link.marks import PAGE_BYTES, Marks
from kernelproof.judge.link.replies import LONGEST_REPLY_BYTES, REPLY, Done, Loaded, NeedsRoom, Reply, Stopped
from kernelproof.judge.link.tensors import NODE, Blocks, Place, aligned, block_name, pickled, rebuilt
from kernelproof.judge.messages import Raised
from kernelproof.judge.runner import state
from kernelproof.judge.runner.main import Spare
from kernelproof.judge.worker.machine import synchronize

POLL_S = 0.2
INPUTS = "inputs"
OWN_FAILURES = ("error", "out of memory", "invalid", "confined")  # a runner may not blame the baseline or the user
Blame = Callable[[], contextlib.AbstractContextManager[None]]


def malformed() -> Violation:
    return Violation("channel", "it wrote to the judge's own channel")


def _guarded_sizes(data: Any) -> dict[str, int]:
    """By the type of device."""
    sizes: dict[str, int] = {}
    for tensor in tensors_in(data):
        sizes[tensor.device.type] = sizes.get(tensor.device.type, 0) + aligned(guarded_bytes(tensor))
    return sizes


class Remote:
    def __init__(self, spare: Spare, device: torch.device, blame: Blame, most_output_bytes: float = math.inf) -> None:
        """Inside `blame`, a failure is put down to this runner's implementation."""
        self.pid, self.connection = spare.pid, spare.connection
        self.device, self.blame, self.most_output_bytes = device, blame, most_output_bytes
        self.on_load: Callable[[Loaded], None] = lambda _: None
        self.deadline = math.inf
        self.blocks: dict[str, torch.Tensor] = {}
        self.has_interpreted = self.is_stopped = self.has_ended = False

    def _died(self, status: int) -> NoReturn:
        self.has_ended = True
        raise Ended(Raised(kind="crash", message=cause_of_death(os.waitstatus_to_exitcode(status))))

    def stop(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        _, status = os.waitpid(self.pid, os.WUNTRACED)
        if not os.WIFSTOPPED(status):
            self._died(status)
        os.killpg(self.pid, signal.SIGSTOP)  # only now, because a thread cannot stop while it is starting a child
        self.is_stopped = True

    def require_still_stopped(self) -> None:
        has_changed, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if has_changed and (os.WIFCONTINUED(status) or os.WIFSTOPPED(status)):
            raise Violation("threads", "it woke itself while the judge had stopped it")
        if has_changed:
            self._died(status)

    def resume(self) -> None:
        os.killpg(self.pid, signal.SIGCONT)
        self.is_stopped = False

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        if not self.has_ended:
            os.waitpid(self.pid, 0)
            self.has_ended = True

    def send(self, message: bytes = b"") -> None:
        """An empty one tells a request that is under way to go on. If the runner has died, its reply will say so."""
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(message)

    def start(self, request: Callable[..., Any], *arguments: Any) -> None:
        synchronize(self.device)  # so that its inputs are there, and the GPU is its own
        if self.is_stopped:
            self.require_still_stopped()
            self.resume()
        self.send(pickled((request, arguments), self.blocks))

    def has_replied(self, wait_s: float = 0) -> bool:
        return bool(select.select([self.connection], [], [], wait_s)[0])

    def await_reply(self) -> None:
        while not self.has_replied(POLL_S):
            if time.monotonic() > self.deadline:
                raise TimeoutError
            has_died, status = os.waitpid(self.pid, os.WNOHANG)  # a fork of it may hold the socket open
            if has_died and not self.has_replied():
                self._died(status)

    def _next_reply(self) -> Reply:
        self.await_reply()
        try:
            return REPLY.validate_json(self.connection.recv_bytes(LONGEST_REPLY_BYTES))
        except (EOFError, ConnectionError):
            self._died(os.waitpid(self.pid, 0)[1])
        except (OSError, ValidationError):
            raise malformed() from None

    def _make_room(self, need: NeedsRoom) -> None:
        if need.size > self.most_output_bytes or need.device_type not in ("cpu", self.device.type):
            raise MemoryError(f"it returned {need.size:,} bytes")
        self._share(state.OUTPUTS, need.device_type, need.size, lambda _, size: self.send(b"%d" % size))

    def await_mark(self, mark: int, shares_a_core: bool) -> int:
        """Gives the time at which it was seen."""
        while not (seen_ns := self.marks.watch(mark, self.has_replied, shares_a_core)):
            if not isinstance(reply := self._next_reply(), NeedsRoom):
                self._value_of(reply)  # which raises whatever has ended the call
                raise Violation("parent's clock", "a call left no marks for the judge's clock")
            self._make_room(reply)
        return seen_ns

    def reply(self) -> Any:
        while isinstance(reply := self._next_reply(), NeedsRoom):
            self._make_room(reply)
        return self._value_of(reply)

    def _value_of(self, reply: Done | Stopped) -> Any:
        self.has_interpreted |= reply.loaded.has_interpreted
        self.on_load(reply.loaded)
        if isinstance(reply, Done):
            return reply.value
        if isinstance(reply.cause, Raised) and reply.cause.kind not in OWN_FAILURES:
            raise malformed()
        raise Ended(reply.cause)

    def finish(self) -> Any:
        value = self.reply()
        self.stop()
        return value

    def ask(self, request: Callable[..., Any], *arguments: Any) -> Any:
        """Has the runner call `request(runner, *arguments)`."""
        with self.blame():
            self.start(request, *arguments)
            return self.finish()

    def _send_descriptor(self, descriptor: int) -> None:
        with contextlib.suppress(ConnectionError):
            reduction.send_handle(self.connection, descriptor, self.pid)
        os.close(descriptor)

    def _share(self, purpose: str, device_type: str, least_bytes: int, announce: Callable[[str, int], None]) -> None:
        """A block at least doubles, so the ones that it has replaced take no more memory than it does."""
        name = block_name(purpose, device_type)
        descriptor, size = blocks.new_block(device_type, max(least_bytes, 2 * len(self.blocks.get(name, ()))))
        self.blocks[name] = blocks.mapped(device_type, descriptor, size)
        announce(name, size)
        self._send_descriptor(descriptor)

    def open(self) -> None:
        self.ask(state.open_device, self.device.type == "cpu")
        descriptor, _ = blocks.new_block("cpu", PAGE_BYTES)
        self.marks = Marks(descriptor)
        self.start(state.map_marks)
        self._send_descriptor(descriptor)
        self.finish()

    def _reserve(self, purpose: str, device_type: str, size: int) -> None:
        if len(self.blocks.get(block_name(purpose, device_type), ())) < size:
            self._share(purpose, device_type, size, lambda name, n: self.start(state.map_block, name, device_type, n))
            self.finish()

    def gpu_block(self, purpose: str, size: int) -> torch.Tensor:
        """That many bytes, which both processes see."""
        self._reserve(purpose, "cuda", max(size, 1))
        return self.blocks[block_name(purpose, "cuda")][:size]

    def gpu_inputs(self, data: Any) -> torch.Tensor:
        """The bytes on the GPU that `inputs_like(data)` takes, with their guard bands."""
        return self.gpu_block(INPUTS, _guarded_sizes(data).get("cuda", 0))

    def inputs_like(self, data: Any, purpose: str = INPUTS) -> Inputs:
        """A guarded copy of `data` that both processes see. It takes the place of the last one for that purpose."""
        ends = _guarded_sizes(data)
        for device_type, size in ends.items():
            self._reserve(purpose, device_type, size)

        def allocate(size: int, device: torch.device) -> torch.Tensor:
            ends[device.type] -= aligned(size)
            return self.blocks[block_name(purpose, device.type)][ends[device.type] :][:size]

        return Inputs(data, GuardBands(allocate))

    @contextlib.contextmanager
    def lending(self, data: Any) -> Iterator[Any]:
        """A shared copy whose memory is given back afterwards, since weights are large."""
        yield self.inputs_like(data, purpose := "loan").data
        for name in [name for name in self.blocks if name.startswith(purpose)]:
            self.ask(state.unmap_block, name)
            blocks.unmap(self.blocks.pop(name))

    def unmap_blocks(self) -> None:
        """Once it has ended."""
        while self.blocks:
            blocks.unmap(self.blocks.popitem()[1])

    def outbox(self) -> Blocks:
        """A copy of all that the runner has handed over, which it can no longer change."""
        return {name: block.clone() for name, block in self.blocks.items() if name.startswith(state.OUTPUTS)}

    def output(self, description: Any, outbox: Blocks | None = None) -> Any:
        """Views into that copy. Without one, they are of the shared block, which the next request overwrites."""

        def tensor_at(place: Place) -> torch.Tensor:
            tensor = place.tensor(self.blocks if outbox is None else outbox)
            if tensor.nbytes > self.most_output_bytes:  # strides of 0 make a small block a vast tensor
                raise MemoryError(f"it returned {tensor.nbytes:,} bytes")
            return tensor

        try:
            return rebuilt(NODE.validate_python(description), tensor_at)
        except (ValueError, TypeError):
            raise malformed() from None
