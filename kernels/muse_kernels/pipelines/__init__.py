"""Operators that are called eagerly, with all their preprocessing in the call. Each is in plain Triton."""
