"""The public modules and functions. Each checks its arguments, and a module calls one operator of `torch.ops`."""

import triton

TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")

# Clusters and TMA rely on how these launch a kernel, and under another release they could be wrong without a sign.
if ".".join(triton.__version__.split(".")[:2]) not in TRITON_RELEASES:
    raise ImportError(
        f"muse_kernels needs Triton {TRITON_RELEASES[0]} to {TRITON_RELEASES[-1]}, not {triton.__version__}"
    )
