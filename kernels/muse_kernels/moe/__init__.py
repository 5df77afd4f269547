"""Routed NVFP4 experts."""
