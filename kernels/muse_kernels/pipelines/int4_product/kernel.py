"""Persistent CTAs take tiles of the output in turn."""

from typing import Any

from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES, fence_proxy_async, init_pipeline
from muse_kernels.hopper.compile_time import compile_time, rounded_up
from muse_kernels.hopper.copies import swizzled_boxes, tensor_map
from muse_kernels.hopper.launch import H200_SMS, grid_dependency_sync
from muse_kernels.hopper.memory import MOST_SHARED_BYTES, keep_shared, reserve_shared
from muse_kernels.hopper.threads import thread_index
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.pipelines.boxes import BoxedLaunch
from muse_kernels.pipelines.heuristics import ProductTiling
from muse_kernels.pipelines.int4_product.consumers import consume_int4_tiles
from muse_kernels.pipelines.int4_product.plan import (
    MMA_ROWS,
    PRODUCERS,
    RUN_DEPTH,
    UNIT_DEPTH,
    Operands,
    ProductPlan,
    product_pipeline,
)
from muse_kernels.pipelines.int4_product.producer import produce_int4_tiles
from muse_kernels.pipelines.plan import Launch, Strides

MOST_STAGES = 8
SPARE_SHARED_BYTES = 1024  # for the barriers, and for what Gluon hands to the producer
REGISTERS = 168  # of each of the twelve warps' threads, until the producer gives some up


@gluon.jit(do_not_specialize=["rows", "n", "splits"])
def int4_product_kernel(
    x: gl.tensor,
    packed: gl.tensor,
    scales: gl.tensor,
    up: gl.tensor,
    up_scales: gl.tensor,
    bias: gl.tensor,
    order: gl.tensor,
    table: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    n: gl.tensor,
    splits: gl.tensor,
    plan: ProductPlan,
) -> None:
    gl.static_assert(16 * gl.num_warps() == MMA_ROWS and plan.stage_bytes % SWIZZLE_PERIOD == 0)
    shared = reserve_shared(plan.stages * (plan.stage_bytes + 2 * BARRIER_BYTES))
    FULL_ARRIVALS: gl.constexpr = PRODUCERS + (1 if plan.is_boxed else 0)  # for each thread's copies, and the bulk ones
    init_pipeline(product_pipeline(plan).barriers, plan.stages, FULL_ARRIVALS, gl.num_warps(), thread_index() == 0)
    fence_proxy_async()
    source = tensor_map("int4_product_kernel") if plan.is_boxed else x
    operands = Operands(source, packed, scales, up, up_scales, bias, order, table, out, rows, n, splits)
    grid_dependency_sync()
    gl.warp_specialize(
        [(consume_int4_tiles, (operands, plan)), (produce_int4_tiles, (operands, plan))], [4], [plan.producer_registers]
    )
    keep_shared(shared)


def fits_product(k: int, strides: Strides) -> bool:
    """Whether the rows of packed matrices that start aligned are whole, aligned runs."""
    return k % RUN_DEPTH.value == 0 and strides[-1] == 1 and all(stride % 16 == 0 for stride in strides[:-1])


def product_launch(
    tiling: ProductTiling,
    row_tiles: int,
    n: int,
    k: int,
    group: int,
    strides: Strides,
    scale_strides: Strides,
    *,
    x_stride: int,
    bias_stride: int = 0,
    top_k: int = 1,
    **operands: Any,
) -> Launch:
    """`row_tiles` is the most that there can be, and `operands` are the kernel's other arguments.

    `strides` and `scale_strides` each start with the stride from one expert to the next.
    """
    span, columns = min(group & -group, UNIT_DEPTH.value), MMA_ROWS.value // (2 if "up" in operands else 1)
    codes_at = 2 * tiling.height * tiling.depth
    scales_at = codes_at + MMA_ROWS.value * tiling.depth // 2
    stage_bytes = rounded_up(scales_at + 4 * MMA_ROWS.value * tiling.depth // span, SWIZZLE_PERIOD.value)
    box_rows = tiling.height & -tiling.height  # Triton takes only a power of two
    plan = ProductPlan(
        k=k,
        group=group,
        span=span,
        strides=strides,
        scale_strides=scale_strides,
        x_stride=x_stride,
        bias_stride=bias_stride,
        top_k=top_k,
        columns=columns,
        height=tiling.height,
        box_rows=box_rows,
        depth=tiling.depth,
        stages=min((MOST_SHARED_BYTES - SPARE_SHARED_BYTES) // stage_bytes, MOST_STAGES),
        codes_at=codes_at,
        scales_at=scales_at,
        stage_bytes=stage_bytes,
        producer_registers=56 if tiling.is_boxed and tiling.depth == UNIT_DEPTH.value else 88,
        is_exact=tiling.is_exact,
        is_boxed=tiling.is_boxed,
    )
    ctas = min(row_tiles * cdiv(n, columns) * tiling.splits, H200_SMS)
    operands = dict.fromkeys(("up", "up_scales", "bias", "order", "table")) | operands
    boxes = {operands["x"]: lambda x: swizzled_boxes(x, box_rows)} if tiling.is_boxed else {}
    launch = BoxedLaunch(
        boxes,
        int4_product_kernel,
        (ctas,),
        MMA_ROWS.value // 16,
        **operands,
        n=n,
        splits=tiling.splits,
        plan=compile_time(plan),
    )
    launch.options["maxnreg"] = REGISTERS
    return launch
