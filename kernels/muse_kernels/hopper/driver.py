"""The few calls to the CUDA driver that an eager call makes. They go through ctypes, which is the quickest way."""

import ctypes
import functools
from typing import Any

from muse_kernels.hopper.launch import KernelLaunch

TENSOR_MAP_BYTES = 128  # and its alignment


@functools.cache
def cuda_driver() -> Any:
    return ctypes.PyDLL("libcuda.so.1")


def driver_error(function: str, error: int) -> RuntimeError:
    return RuntimeError(f"{function} failed with CUDA error {error}")


def launch_config(launch: KernelLaunch, stream: int) -> Any:
    """Fills in a `CUlaunchConfig` as Triton's launcher would."""
    from cuda.bindings.driver import (
        CUclusterSchedulingPolicy,
        CUlaunchAttribute,
        CUlaunchAttributeID,
        CUlaunchConfig,
    )

    metadata = launch.compiled.metadata
    overlap, cluster, policy = (CUlaunchAttribute() for _ in range(3))
    overlap.id = CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = metadata.launch_pdl
    cluster.id = CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = launch.cluster
    cluster.value.clusterDim.y = 1
    cluster.value.clusterDim.z = 1
    policy.id = CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
    policy.value.clusterSchedulingPolicyPreference = CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
    attributes = [overlap, cluster, policy] if launch.cluster > 1 else [overlap]

    config = CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (launch.grid[0] * launch.cluster, *launch.grid[1:], 1, 1)[:3]
    config.blockDimX = 32 * metadata.num_warps
    config.blockDimY = 1
    config.blockDimZ = 1
    config.sharedMemBytes = metadata.shared
    config.hStream = stream
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class TensorMap:
    """The `CUtensorMap` of a descriptor from `swizzled_boxes`, whose matrix may move from one launch to the next."""

    def __init__(self, boxes: Any) -> None:
        from cuda.bindings import driver

        self.memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        self.pointer = ctypes.c_void_p(
            ctypes.addressof(self.memory) + -ctypes.addressof(self.memory) % TENSOR_MAP_BYTES
        )
        error = cuda_driver().cuTensorMapEncodeTiled(
            self.pointer,
            int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
            2,
            ctypes.c_void_p(boxes.base.data_ptr()),
            (ctypes.c_uint64 * 2)(*reversed(boxes.shape)),
            (ctypes.c_uint64 * 1)(boxes.strides[0] * boxes.base.itemsize),
            (ctypes.c_uint32 * 2)(*reversed(boxes.block_shape)),
            (ctypes.c_uint32 * 2)(1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        if error:
            raise driver_error("cuTensorMapEncodeTiled", error)
        self.address: int | None = None  # to which it was last moved

    def move_to(self, address: int) -> None:
        if address == self.address:  # as it mostly is, since torch reuses its memory
            return
        if error := cuda_driver().cuTensorMapReplaceAddress(self.pointer, ctypes.c_void_p(address)):
            raise driver_error("cuTensorMapReplaceAddress", error)
        self.address = address
