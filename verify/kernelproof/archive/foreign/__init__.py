"""Repositories that the challenge's teams published, each in a layout of its own."""
