"""The kernel for many tokens."""
