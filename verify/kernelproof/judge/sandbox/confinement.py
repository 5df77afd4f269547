"""Confines the calling process for good, with its future threads and children. None of it needs root.

Landlock limits the files that it can open and the processes that it can trace. A seccomp filter closes what Landlock
leaves open. Only Linux has the libraries that this module imports.
"""

import ctypes
import errno
import os
import resource
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

import landlockpy
import seccompy
from landlockpy import AccessFS, Scope
from seccompy import ArgCmp, CmpOp

from kernelproof.judge.sandbox.paths import device_paths, import_folders, readable_paths

READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
USE_DEVICE = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
WRITE = (
    READ
    | (AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.REFER | AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR)
    | (AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.MAKE_SYM | AccessFS.MAKE_FIFO)
)
OF_A_FILE = AccessFS.READ_FILE | AccessFS.EXECUTE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
SCOPES_SIGNALS_FROM_ABI = 6

REFUSED_CALLS = (
    *("connect", "io_uring_setup"),  # io_uring opens sockets without calling `socket`
    *("keyctl", "add_key", "request_key"),  # the user's keyrings
    *("shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"),  # others' memory
    *("semget", "semop", "semtimedop", "semctl"),
    "memfd_create",  # memory that no process is charged for
    *("perf_event_open", "bpf", "syslog", "unshare", "setns"),
)
# These report success and do nothing, because compilers and build tools call them and stop at an error.
IGNORED_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),  # Landlock lets these pass
    *("utime", "utimes", "futimesat", "utimensat", "file_setattr"),
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat", "removexattr", "lremovexattr", "fremovexattr"),
    "removexattrat",
    *("setsid", "setpgid"),  # its process group is how the judge stops it, and counts its memory
    *("setpriority", "ioprio_set", "sched_setscheduler", "sched_setparam", "sched_setattr", "migrate_pages"),
)
CALLS_ON_A_PROCESS = ("sched_setaffinity", "prlimit64", "move_pages")  # whose first argument is 0 for the caller
SIGNALLING_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal")
CALLS_OF_A_WORKER = ("memfd_create", "sched_setaffinity")  # it shares memory with its runners, and places their threads
# F_SETOWN, F_SETOWN_EX, FIOSETOWN and SIOCSPGRP
SETTING_AN_OWNER = (("fcntl", 8), ("fcntl", 15), ("ioctl", 0x8901), ("ioctl", 0x8902))
INT_MASK = 0xFFFF_FFFF
X32_CALL = 0x4000_0000  # x86-64 takes most calls under a second number, with this bit set
SOCKET_TYPE_MASK = 0xF

CAPABILITY_VERSION_3, CAP_DAC_READ_SEARCH = 0x2008_0522, 1 << 2


def _allow(rules: landlockpy.Ruleset, paths: Iterable[Path], access: AccessFS) -> None:
    for path in filter(os.path.exists, paths):
        if path.is_relative_to("/proc"):
            os.open(path, os.O_PATH)  # and stays open, or the kernel may make the file anew, without its rule
        rules.allow_path(path, access if path.is_dir() else access & OF_A_FILE)


def _restrict_files(writable: Sequence[Path], readable: Sequence[Path], uses_gpu: bool, scopes_signals: bool) -> None:
    scopes = Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET if scopes_signals else Scope.ABSTRACT_UNIX_SOCKET
    with landlockpy.Ruleset(scoped=scopes) as rules:
        _allow(rules, readable, READ)
        _allow(rules, import_folders(), AccessFS.READ_DIR)  # Python lists a folder to find a module in it
        _allow(rules, device_paths(uses_gpu), USE_DEVICE)
        _allow(rules, writable, WRITE)
        rules.restrict()


def _with_its_group(pid: int) -> tuple[int, ...]:
    """As a system call's 64-bit argument, into which a negative `int` may be widened in either way."""
    return pid, 2**32 - pid, 2**64 - pid


def _restrict_system_calls(scopes_signals: bool, runners: Sequence[int]) -> None:
    calls, spared = seccompy.Filter(), CALLS_OF_A_WORKER if runners else ()

    def answer(name: str, error: int, *conditions: ArgCmp) -> None:
        if name in spared:
            return
        try:
            number = seccompy.syscall_nr(name)
        except ValueError:  # Arm has only the newer form of some calls
            return
        calls.errno(number, error, args=conditions)
        calls.errno(number | X32_CALL, errno.ENOSYS)

    # CUDA listens on a Unix socket of its own. With no `connect` and no datagrams, such a socket reaches nobody.
    for name in ("socket", "socketpair"):
        answer(name, errno.EACCES, ArgCmp(0, CmpOp.NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            answer(name, errno.EACCES, ArgCmp(1, CmpOp.MASKED_EQ, kind, SOCKET_TYPE_MASK))
    for name in REFUSED_CALLS:
        answer(name, errno.EACCES)
    for name in IGNORED_CALLS:
        answer(name, 0)
    for name in CALLS_ON_A_PROCESS:
        answer(name, errno.EPERM, ArgCmp(0, CmpOp.NE, 0), ArgCmp(0, CmpOp.NE, os.getpid()))
    if not scopes_signals:
        for name in SIGNALLING_CALLS:
            targets = [target for pid in runners if name == "kill" for target in _with_its_group(pid)]
            answer(name, errno.EPERM, *(ArgCmp(0, CmpOp.NE, target) for target in (os.getpid(), *targets)))
    if runners:  # Linux would signal a file's owner on the worker's behalf
        for name, command in SETTING_AN_OWNER:
            answer(name, errno.EPERM, ArgCmp(1, CmpOp.MASKED_EQ, command, INT_MASK))
    calls.load()


def _drop_capabilities() -> None:
    """Root keeps only its right to read, within Landlock's rules, so that another user's Python still loads."""
    libc, header = ctypes.CDLL(None, use_errno=True), (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, for each half of the capabilities
    libc.capget(header, held)
    kept = held[0] & CAP_DAC_READ_SEARCH
    if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):
        raise OSError(ctypes.get_errno(), "the sandbox could not drop its capabilities")


def confine(
    *,
    writable: Sequence[Path],
    readable: Sequence[Path],
    imported_packages: Iterable[str],
    uses_gpu: bool,
    memory_bytes: int,
    runners: Sequence[int] = (),
) -> None:
    """A worker names its `runners`. It may signal them, though they are in other sandboxes, and watch them in /proc."""
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError("the sandbox must be entered before a second thread starts, which it would not hold")
    # RLIMIT_DATA refuses one large allocation at once. `usage` catches many processes, and shared mappings.
    for limit, most in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_FSIZE, memory_bytes)):
        already = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if already == resource.RLIM_INFINITY else min(most, already),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    scopes_signals = landlockpy.abi_version() >= SCOPES_SIGNALS_FROM_ABI and not runners
    readable = [*readable, *readable_paths(imported_packages), *([Path("/proc")] if runners else [])]
    _restrict_files(writable, readable, uses_gpu, scopes_signals)
    _drop_capabilities()
    _restrict_system_calls(scopes_signals, runners)
