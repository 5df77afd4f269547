"""Runs a module, such as the judge's worker, in a fork of a process that has imported torch, which saves seconds.

The module's own code runs as it always does. Tests that start the command in a process of its own use real workers.
"""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
from multiprocessing import forkserver
from multiprocessing.reduction import DupFd
from pathlib import Path
from unittest import mock

PATH = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
CONTEXT = multiprocessing.get_context("forkserver")
STARTING = threading.Lock()


@functools.cache
def _server(sglang):
    """One for each release of SGLang, whose layers it imports too, and one without."""
    (server := forkserver.ForkServer()).set_forkserver_preload(["support.preloaded"])
    if sglang is not None:
        server.set_forkserver_preload(["support.preloaded", "support.preloaded_sglang"])
    return server


class Descriptor:
    """Arrives in the fork as a number of its own."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _detach, (DupFd(self.number),)


def _detach(duplicate):
    return duplicate.detach()


def _become(module, arguments, environment, stdin, stdout, channel=None):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for source, target in ((stdin, 0), (stdout, 1), (stdout, 2), (channel or stdout, 3)):
        os.dup2(source, target)
    if channel:
        os.closerange(4, 256)  # a worker has no others
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w", 1), os.fdopen(2, "w", 1)
    sys.argv[1:] = ["3", *arguments[1:]] if channel else arguments
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.stdout.flush()
    os._exit(0)


class Fork:
    """As much of `subprocess.Popen` as the judge uses, for a command with `-m`. `sglang` is its sources' path."""

    def __init__(self, command, env, pass_fds=(), sglang=None, **_):
        (their_in, our_in), (our_out, their_out) = os.pipe(), os.pipe()
        descriptors = map(Descriptor, (their_in, their_out, *pass_fds))
        module, *arguments = map(str, command[command.index("-m") + 1 :])
        self.process = CONTEXT.Process(target=_become, args=(module, arguments, env, *descriptors))
        with (
            STARTING,
            mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([*PATH, *map(str, sglang or ())])),  # for the server
            mock.patch.object(forkserver, "connect_to_new_process", _server(sglang).connect_to_new_process),
        ):
            self.process.start()
        os.close(their_in)
        os.close(their_out)
        self.pid, self.stdin, self.stdout = self.process.pid, os.fdopen(our_in, "wb"), os.fdopen(our_out, "rb")

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self.process.kill()  # it may not have a group of its own yet
        self.process.join()


def forked_subprocess():
    """In the place of the module."""
    return mock.Mock(Popen=Fork, PIPE=subprocess.PIPE, STDOUT=subprocess.STDOUT)
