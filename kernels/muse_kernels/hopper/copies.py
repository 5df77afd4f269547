"""Asynchronous copies from global to shared memory."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from muse_kernels.hopper.threads import asm_volatile

BOX_COLUMNS = 64
BULK_COPY = gl.constexpr("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes")
BULK_COPY_EVICT_FIRST = gl.constexpr(f"""{{
.reg .b64 policy;
createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
@$5 {BULK_COPY.value}.L2::cache_hint [$1], [$2], $3, [$4], policy;
}}""")
TMA_LOAD = gl.constexpr(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2, {$3, $4}], [$5];"
)


@gluon.jit
def cp_async_bulk(
    target: gl.tensor,
    source: gl.tensor,
    size: gl.tensor,
    barrier: gl.tensor,
    guard: gl.tensor,
    EVICT_FIRST: gl.constexpr,
) -> None:
    """Starts a copy whose bytes `barrier` counts. The addresses and the size are multiples of 16 bytes.

    `EVICT_FIRST` is for data that is read only once, and makes it the first to leave L2.
    """
    PTX: gl.constexpr = BULK_COPY_EVICT_FIRST if EVICT_FIRST else "@$5 " + BULK_COPY + " [$1], [$2], $3, [$4];"
    asm_volatile(PTX, ",r,l,r,r,b", (target, source, size, barrier, guard))


@gluon.jit
def cp_async_16(target: gl.tensor, source: gl.tensor, guard: gl.tensor) -> None:
    """Copies 16 bytes for each lane. For scattered rows this is several times quicker to issue than bulk copies."""
    asm_volatile("@$3 cp.async.cg.shared.global [$1], [$2], 16;", ",r,l,b", (target, source, guard))


@gluon.jit
def cp_async_16_zfill(target: gl.tensor, source: gl.tensor, exists: gl.tensor) -> None:
    """Copies 16 bytes for each lane, or writes zeros where `exists` is false.

    It has no eviction policy, which gains nothing here and for which ptxas 12.8 can emit an illegal instruction.
    """
    asm_volatile("cp.async.cg.shared.global [$1], [$2], 16, $3;", ",r,l,r", (target, source, gl.where(exists, 16, 0)))


@gluon.jit
def cp_async_4(target: gl.tensor, source: gl.tensor, guard: gl.tensor) -> None:
    asm_volatile("@$3 cp.async.ca.shared.global [$1], [$2], 4;", ",r,l,b", (target, source, guard))


@gluon.jit
def cp_async_commit() -> None:
    """Closes a group of this thread's vector and word copies."""
    asm_volatile("cp.async.commit_group;", "", ())


@gluon.jit
def cp_async_wait(PENDING_GROUPS: gl.constexpr) -> None:
    asm_volatile("cp.async.wait_group $1;", ",n", (PENDING_GROUPS,))


@gluon.jit
def cp_async_mbarrier_arrive(barrier: gl.tensor) -> None:
    """Each lane arrives at `barrier` once its earlier copies have landed."""
    asm_volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (barrier,))


def swizzled_boxes(matrix: torch.Tensor, rows: int) -> TensorDescriptor:
    """Describes a BF16 matrix for `tma_load`. A box has `rows` rows of 128 bytes, swizzled as wgmma reads them."""
    return TensorDescriptor.from_tensor(matrix, [rows, BOX_COLUMNS], gl.NVMMASharedLayout(128, 16))


@gluon.constexpr_function
def _tensor_map_ptx(kernel: str, index: int) -> str:
    """Triton follows each descriptor of a matrix with its two sizes and its two strides."""
    return f"mov.b64 $0, {kernel}_param_{5 * index}; cvta.param.u64 $0, $0; prefetch.tensormap [$0];"


@gluon.jit
def tensor_map(KERNEL: gl.constexpr, INDEX: gl.constexpr = 0) -> gl.tensor:
    """Starts to fetch a tensor descriptor and returns its address. Descriptors must be the kernel's first arguments."""
    return gl.inline_asm_elementwise(_tensor_map_ptx(KERNEL, INDEX), "=l", [], gl.int64, False, 1)


@gluon.jit
def tma_load(target: gl.tensor, descriptor: gl.tensor, row: gl.tensor, column: gl.tensor, barrier: gl.tensor) -> None:
    """Copies one box of a matrix by TMA. What lies outside the matrix arrives as zeros."""
    asm_volatile(TMA_LOAD, ",r,l,r,r,r", (target, descriptor, column, row, barrier))
