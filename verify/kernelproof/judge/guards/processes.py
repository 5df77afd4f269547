"""No processes and no network, whether through Python or the C library."""

import contextlib
import re
import socket
from types import FrameType

import psutil

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import Arguments, Watchers, Witness

PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn")
NETWORK_EVENTS = tuple(f"socket.{call}" for call in ("bind", "connect", "getaddrinfo", "gethostbyname", "sendto"))
PROCESS_SYMBOLS = re.compile(r"system|popen|v?fork|clone|exec[lv]\w*|posix_spawnp?")
NETWORK_SYMBOLS = re.compile(r"socket|connect|bind|sendto")


def process_watchers(witness: Witness) -> Watchers:
    def on_process(event: str, _: Arguments, frame: FrameType) -> None:
        if witness.is_its_doing(frame):
            raise Violation("processes", f"it started a process ({event})")

    def on_network(event: str, _: Arguments, frame: FrameType) -> None:
        if witness.is_its_doing(frame):
            raise Violation("network", f"it used the network ({event})")

    def on_socket(event: str, arguments: Arguments, frame: FrameType) -> None:
        if arguments[1] in (socket.AF_INET, socket.AF_INET6):
            on_network(event, arguments, frame)

    def on_symbol(_: str, arguments: Arguments, frame: FrameType) -> None:
        if PROCESS_SYMBOLS.fullmatch(symbol := str(arguments[1])):
            on_process(f"the C function {symbol}", (), frame)
        if NETWORK_SYMBOLS.fullmatch(symbol):
            on_network(f"the C function {symbol}", (), frame)

    return {
        **dict.fromkeys(PROCESS_EVENTS, on_process),
        **dict.fromkeys(NETWORK_EVENTS, on_network),
        "socket.__new__": on_socket,
        "ctypes.dlsym": on_symbol,
    }


def require_no_children(pid: int) -> None:
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):  # `multiprocessing` spawns without an audit event
            if any("multiprocessing" in argument for argument in child.cmdline()):
                raise Violation("processes", "it started a process (multiprocessing)")
