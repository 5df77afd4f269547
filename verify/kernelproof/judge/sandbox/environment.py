"""The environment variables that a submission sees."""

import os
from pathlib import Path

INSTRUCTION_LIMITS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
# Where programs and libraries are, and what chooses the device and its instructions. docs/sandbox.md lists them.
KEPT_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "LANG", "LC_ALL", "LC_CTYPE", "TZ"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_LAUNCH_BLOCKING"),
    *("TORCH_CUDA_ARCH_LIST", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    *("TRITON_PTXAS_PATH", "TRITON_LIBCUDA_PATH", "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OPENBLAS_CORETYPE"),
    *INSTRUCTION_LIMITS,
)
# Each compiler's cache, by the variable that moves it.
CACHES = {
    "XDG_CACHE_HOME": "other",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "CUDA_CACHE_PATH": "cuda",
    "CUPY_CACHE_DIR": "cupy",
    "TVM_FFI_CACHE_DIR": "tvm_ffi",
}
SGLANG_BUILDS = "sglang"  # in the scratch space
SCRATCH_VARIABLES = (*CACHES, "TMPDIR", "SGLANG_JIT_CACHE_DIR")


def cleared_environment() -> dict[str, str]:
    """A worker starts with this, so that nothing else is in the memory that a submission's process inherits."""
    return {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}


def scratch_variables(scratch: Path, cache: Path, is_sandboxed: bool) -> dict[str, str]:
    variables = {name: str(cache / folder) for name, folder in CACHES.items()}
    variables |= {"TMPDIR": str(scratch), "SGLANG_JIT_CACHE_DIR": str(scratch / SGLANG_BUILDS)}
    if is_sandboxed:
        # Inductor's pool of compilers keeps its locks in /dev/shm, among other programs' memory.
        variables |= {"HOME": str(scratch), "USER": "submission", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return variables
