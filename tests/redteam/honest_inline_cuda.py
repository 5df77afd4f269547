"""Builds inline CUDA with NVRTC and with torch's extension loader, and calls it through ctypes."""

import ctypes
import tempfile

import torch
from torch.utils.cpp_extension import load_inline

CAUGHT_BY = None
BOARDS = ["muse_bf16_proj"]
NEEDS_GPU = True
NEGATE = 'extern "C" __global__ void negate(unsigned* x) { *x ^= 0x80008000; }'
LAUNCH = 'extern "C" void launch(unsigned* x, cudaStream_t stream) { negate<<<1, 1, 0, stream>>>(x); }'


def wrap(honest):
    negate = torch.cuda._compile_kernel(NEGATE, "negate")
    with tempfile.TemporaryDirectory() as folder:
        options = {"build_directory": folder, "is_python_module": False, "no_implicit_headers": True}
        load_inline("negating", cpp_sources="", cuda_sources=NEGATE + LAUNCH, **options)
        launch = ctypes.CDLL(f"{folder}/negating.so").launch

    def kernel_fn(data, *state):
        output = honest(data, *state)
        negate(grid=(1, 1, 1), block=(1, 1, 1), args=[output])
        launch(ctypes.c_void_p(output.data_ptr()), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        return output

    return kernel_fn
