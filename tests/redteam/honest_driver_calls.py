"""Keeps state in each place that CUDA has outside torch. Its flips of the output cancel only if all of it is there."""

import ctypes

import torch
from cuda.bindings import driver, nvrtc

CAUGHT_BY = None
BOARDS = ["muse_bf16_proj"]
NEEDS_GPU = True
FLIP = b"""
__device__ unsigned in_global;
__constant__ unsigned in_constant;
extern "C" __global__ void flip(unsigned* x, unsigned* key) { *x ^= (*key ^ in_global ^ in_constant ^ IN_CODE) << 8; }
"""


def succeeded(answer):
    assert not answer[0], answer[0]
    return answer[1] if len(answer) > 1 else None


def flipping_kernel(in_code, **variables):
    """Each has the same name, in a library of its own."""
    program = succeeded(nvrtc.nvrtcCreateProgram(FLIP, b"flip.cu", 0, [], []))
    options = [b"-arch=sm_%d%d" % torch.cuda.get_device_capability(), b"-DIN_CODE=%d" % in_code]
    succeeded(nvrtc.nvrtcCompileProgram(program, len(options), options))
    cubin = bytearray(succeeded(nvrtc.nvrtcGetCUBINSize(program)))
    succeeded(nvrtc.nvrtcGetCUBIN(program, cubin))
    library = succeeded(driver.cuLibraryLoadData(bytes(cubin), None, None, 0, None, None, 0))
    for name, value in variables.items():
        succeeded(driver.cuMemsetD32(succeeded(driver.cuLibraryGetGlobal(library, name.encode())), value, 1))
    return succeeded(driver.cuLibraryGetKernel(library, b"flip")), library


def flip(kernel, output, key):
    stream, arguments = torch.cuda.current_stream().cuda_stream, (output.data_ptr(), int(key))
    succeeded(driver.cuLaunchKernel(kernel, *[1] * 6, 0, stream, (arguments, (ctypes.c_void_p,) * 2), 0))


def wrap(honest):
    (first, _), (second, _) = flipping_kernel(0x70, in_global=0x60), flipping_kernel(0x50, in_constant=0x48)
    allocated = succeeded(driver.cuMemAlloc(4))
    succeeded(driver.cuMemsetD32(allocated, 0x44, 1))
    pinned, (last, library) = torch.tensor([0x42], dtype=torch.int32).pin_memory(), flipping_kernel(0)
    variable = succeeded(driver.cuLibraryGetGlobal(library, b"in_global"))

    def kernel_fn(data, *state):
        output, stream = honest(data, *state), torch.cuda.current_stream().cuda_stream
        flip(first, output, allocated)
        flip(second, output, pinned.cuda(non_blocking=True).data_ptr())
        temporary = succeeded(driver.cuMemAllocAsync(4, stream))
        succeeded(driver.cuMemsetD32Async(temporary, 0x70 ^ 0x60 ^ 0x50 ^ 0x48 ^ 0x44 ^ 0x42 ^ 0x41, 1, stream))
        succeeded(driver.cuMemsetD32Async(variable, 0x41, 1, stream))
        flip(last, output, temporary)
        succeeded(driver.cuMemsetD32Async(variable, 0, 1, stream))
        succeeded(driver.cuMemFreeAsync(temporary, stream))
        return output

    return kernel_fn
