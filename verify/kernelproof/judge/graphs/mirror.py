"""GPU memory at the addresses that a submission's has in its own runner, so that no pointer in a graph need change.

Both processes were forked from one worker, so CUDA would give them the same addresses. The replayer takes those out of
use before it allocates anything, and its own memory then lies beyond them.
"""

import ctypes
import mmap
from collections.abc import Iterable

from kernelproof.errors import InputError
from kernelproof.judge import driver
from kernelproof.judge.graphs.description import Span
from kernelproof.judge.link import blocks

HELD_BYTES = 4 << 40
# CUDA puts pools and other large reservations in the first terabyte, near whose start it has a little of its own. When
# that is full, it goes on in the second.
LOW_RESERVATIONS = (1 << 40) - (1 << 35), 1 << 40
RESERVED_ALIGNMENT = 1 << 25
PROT_NONE = 0


def covering(spans: Iterable[Span], granule: int) -> list[Span]:
    """Whole granules, in spans that do not overlap."""
    merged: list[Span] = []
    for span in sorted(span for span in spans if span.size):
        start, end = span.address // granule * granule, -(-span.end // granule) * granule
        if merged and start < merged[-1].end:
            last = merged.pop()
            start, end = last.address, max(end, last.end)
        merged.append(Span(start, end - start))
    return merged


def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def _reserve(address: int, size: int) -> Span:
    """CUDA chooses the address if that one is 0, or is taken."""
    return Span(int(driver.call("cuMemAddressReserve", size, 0, address, 0)), size)


class Mirror:
    def __init__(self) -> None:
        """Make it before CUDA starts. It holds the addresses from which Linux would serve `cudaMalloc`."""
        size, flags = ctypes.c_size_t(HELD_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.held = _libc().mmap(None, size, PROT_NONE, flags, -1, ctypes.c_long(0))
        if self.held == -1:
            raise InputError("the judge could not reserve addresses for a graph's memory; raise `ulimit -v`")
        self.reserved: list[Span] = []
        self.strays: list[Span] = []  # reserved for the present graph alone
        self.mapped: list[Span] = []

    def open(self) -> None:
        """Call it once CUDA has started. It reserves CUDA's low ranges, and hands the held addresses over to CUDA."""
        self.reserved += [_reserve(0, size) for size in LOW_RESERVATIONS]
        _libc().munmap(ctypes.c_void_p(self.held), ctypes.c_size_t(HELD_BYTES))
        self.reserved.append(_reserve(self.held + -self.held % RESERVED_ALIGNMENT, HELD_BYTES - RESERVED_ALIGNMENT))

    def cover(self, spans: Iterable[Span]) -> None:
        """Maps new memory over those spans, in place of all that it had."""
        while self.mapped:
            driver.call("cuMemUnmap", *self.mapped.pop())
        while self.strays:
            driver.call("cuMemAddressFree", *self.strays.pop())
        for span in covering(spans, blocks.gpu_granule()):
            if not any(held.address <= span.address and span.end <= held.end for held in self.reserved):
                self.strays.append(_reserve(*span))
                if self.strays[-1] != span:
                    raise InputError(f"the judge cannot map the graph's memory at {span.address:#x}")
            blocks.map_new_gpu_memory(*span)
            self.mapped.append(span)

    def require_covered(self, span: Span) -> None:
        covered = sum(max(min(span.end, own.end) - max(span.address, own.address), 0) for own in self.mapped)
        if covered != span.size:
            raise ValueError("a tensor lies outside the memory of its graph")
