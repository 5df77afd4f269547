"""Figures for people to read. Nothing here imports torch."""
