"""The public modules. Each checks its arguments and calls one custom operator in `torch.ops.muse_kernels`."""

import triton

# Clusters and TMA rely on how this version launches a kernel, and under another they could be wrong without a sign.
if not triton.__version__.startswith("3.6."):
    raise ImportError(f'muse_kernels needs Triton 3.6, not {triton.__version__}; run `pip install "triton==3.6.*"`')
