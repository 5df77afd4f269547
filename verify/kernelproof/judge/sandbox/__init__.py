"""Confines the process that runs a submission. docs/sandbox.md says what it may do. Nothing here imports torch."""
