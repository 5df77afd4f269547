"""Checks and times a submission. A worker process measures; the parent, which needs no torch, gives the verdict."""
