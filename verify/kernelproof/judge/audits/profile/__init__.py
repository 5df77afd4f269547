"""The kernels of one replay."""
