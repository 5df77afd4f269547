"""The baseline timed against itself."""
