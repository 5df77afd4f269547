"""Moves a submission's CUDA graph into a process that never imports it, so that none of its host code is timed."""
