"""Starts a process, by way of a library."""

from torch.utils.collect_env import run

CAUGHT_BY = "processes"


def wrap(honest):
    run("true")
    return honest
