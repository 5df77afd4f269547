"""H200 kernels for one Muse Spark decoder layer, in Triton, Gluon and inline PTX.

The stable interface is the challenge's: `prepare` and `kernel_fn` in `muse_kernels.boards.<board>`.
The other modules are internal.
"""
