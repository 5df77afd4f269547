"""Plug-ins for inference servers. They call `muse_kernels.api` and nothing below it."""
