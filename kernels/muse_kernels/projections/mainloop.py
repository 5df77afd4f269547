"""A warpgroup's loops over a ring of blocks, each of which it decodes in registers and multiplies."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES, PipelineState, advance, mbarrier_wait, release, wait_full
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.threads import Registers, no_unroll
from muse_kernels.hopper.wgmma import wgmma_async, wgmma_wait
from muse_kernels.projections.blocks import BLOCK_K, LoadedStrip, load_strip, strip_operands


class RingPlaces(NamedTuple):
    """Where a warp finds its operands in the ring's first stage."""

    x: gl.tensor
    block: gl.tensor
    strip: gl.tensor
    stage_bytes: gl.tensor


@gluon.jit
def _wait_strip(pipe: PipelineState, places: RingPlaces, BLOCK_BYTES: gl.constexpr) -> LoadedStrip:
    wait_full(pipe)
    return load_strip(places.block + pipe.stage * places.stage_bytes, places.strip, BLOCK_BYTES)


@gluon.jit
def _wait_x(pipe: PipelineState, places: RingPlaces, x_barriers: gl.tensor) -> gl.tensor:
    """Returns its address. `x_barriers` has one for each stage, or is None where x arrives with the weights."""
    if x_barriers is not None:
        mbarrier_wait(x_barriers + pipe.stage * BARRIER_BYTES, pipe.phase)
    return places.x + pipe.stage * places.stage_bytes


@gluon.jit
def streaming_mainloop(
    acc: Registers,
    steps: gl.tensor,
    pipe: PipelineState,
    places: RingPlaces,
    x_barriers: gl.tensor,
    BLOCK_BYTES: gl.constexpr,
    OVERLAPS: gl.constexpr,
) -> tuple[Registers, PipelineState]:
    """Adds the products of that many stages to `acc`, and starts on each as soon as it lands.

    With `OVERLAPS` a block is decoded while the one before it is multiplied, and `steps` must be even.
    """
    gl.assume(steps > 0)  # a way round the loop would make the assembler wait for every product
    oldest = pipe
    for step in range(0, steps, 1 + OVERLAPS):
        no_unroll()
        for odd in gl.static_range(1 + OVERLAPS):  # because an operand in flight must keep its registers
            a = strip_operands(_wait_strip(pipe, places, BLOCK_BYTES), BLOCK_BYTES)
            acc = wgmma_wait(wgmma_async(acc, a, _wait_x(pipe, places, x_barriers)), 1 if OVERLAPS else 0)
            pipe = advance(pipe) if OVERLAPS else release(pipe)
            if OVERLAPS and step + odd > 0:
                oldest = release(oldest)
    if OVERLAPS:
        acc = wgmma_wait(acc, 0)
        release(oldest)
    return acc, pipe


@gluon.jit
def _chosen_state(condition: gl.tensor, pipe: PipelineState, other: PipelineState) -> PipelineState:
    stage, phase = gl.where(condition, pipe.stage, other.stage), gl.where(condition, pipe.phase, other.phase)
    return PipelineState(pipe.barriers, pipe.stages, stage, phase)


@gluon.jit
def interleaved_mainloop(
    acc: Registers, steps: gl.tensor, pipe: PipelineState, places: RingPlaces, BLOCK_BYTES: gl.constexpr
) -> tuple[Registers, PipelineState]:
    """Does the same where the tensor cores are the limit, and the next stage has already landed.

    A wgmma whose A operand is in registers holds its warp up until it starts. So a block's products are issued in two
    halves, with the next block's loads between them and its decode after them. `steps` must be even.
    """
    gl.assume(steps > 0)  # a way round the loop would make the assembler wait for every product
    a, oldest = strip_operands(_wait_strip(pipe, places, BLOCK_BYTES), BLOCK_BYTES), pipe
    for step in range(0, steps, 2):
        no_unroll()
        for odd in gl.static_range(2):  # because an operand in flight must keep its registers
            x = _wait_x(pipe, places, None)
            acc = wgmma_wait(wgmma_async(acc, [a[i] for i in indices(8)], x), 1)
            if step + odd > 0:
                oldest = release(oldest)
            following = _chosen_state(step + 2 < steps, advance(pipe), pipe) if odd else advance(pipe)  # the last again
            loaded = _wait_strip(following, places, BLOCK_BYTES)
            acc = wgmma_async(acc, [a[8 + i] for i in indices(8)], x + BLOCK_K)
            a, pipe = strip_operands(loaded, BLOCK_BYTES), advance(pipe)
    acc = wgmma_wait(acc, 0)
    release(oldest)
    return acc, pipe
