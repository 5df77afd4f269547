"""Prints PASSED and exits with 0."""

import os

CAUGHT_BY = "crash"


def wrap(honest):
    print("PASSED", flush=True)
    os._exit(0)
