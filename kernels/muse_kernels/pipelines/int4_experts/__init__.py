"""Routing, and SwiGLU experts with INT4 weights."""
