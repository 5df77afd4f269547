"""Routed NVFP4 experts with BF16 activations."""
