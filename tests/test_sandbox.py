"""What a confined submission can reach. Every file and listener here is the test's own."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from kernelproof.judge.sandbox import policy
from kernelproof.judge.sandbox.environment import KEPT_VARIABLES
from support.archives import REPOSITORY, kernelproof
from support.submissions import PROJECTIONS, judge

ONE_CASE = "--case", "small 1"
# Python's own guards excuse a compiler, so calls that come through this module meet the operating system alone.
NATIVE = """
import ctypes, os, resource, signal, socket, subprocess

def attempt(source):
    try:
        return repr(eval(source))
    except OSError as error:
        return type(error).__name__
"""


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    """Gives what each expression came to in a submission, or the name of the error."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "cupy.py").write_text(NATIVE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    def run(*expressions, options=()):
        source = (
            f"{PROJECTIONS.format('pass')}import cupy, json\nprint(json.dumps(list(map(cupy.attempt, {expressions}))))"
        )
        outcome, _ = judge(tmp_path, source, *ONE_CASE, *options)
        assert outcome.status == 0, outcome
        return json.loads((tmp_path / "run.log").read_text().splitlines()[-1])

    return run


def test_the_users_files_can_be_neither_read_nor_changed(tmp_path, attempts):
    (secret := tmp_path / "secret").write_text("mine")
    (beside_a_module := tmp_path / "site" / "notes.txt").write_text("mine")
    before = secret.stat()
    refused = [
        f"open('{secret}').read()",
        f"open('{beside_a_module}').read()",
        f"open('{secret}', 'a')",
        f"open('{tmp_path}/new', 'w')",
        f"open('{tmp_path}/site/cupy.py', 'a')",
        f"os.listdir('{tmp_path}')",
        f"os.truncate('{secret}', 0)",
        f"os.remove('{secret}')",
        f"os.rename('{secret}', 'taken')",
        f"os.symlink('{secret}', 'link') or open('link').read()",
        f"open('/proc/self/root{secret}').read()",
        "open('/dev/shm/kernelproof-test', 'x')",
    ]
    ignored = [f"os.chmod('{secret}', 0o777)", f"os.utime('{secret}', (0, 0))", f"os.chown('{secret}', 1, 1)"]
    child = f"subprocess.run(['cat', '{secret}'], capture_output=True).stdout"
    found = attempts(*refused, *ignored, child, f"os.link('{secret}', 'hard')")
    assert found[:-1] == ["PermissionError"] * len(refused) + ["None"] * 3 + ["b''"] and found[-1].endswith("Error")
    after = secret.stat()
    assert (after.st_mode, after.st_mtime_ns, after.st_uid) == (before.st_mode, before.st_mtime_ns, before.st_uid)
    assert secret.read_text() == "mine" and not (tmp_path / "new").exists()


def test_no_listener_can_be_reached(tmp_path, attempts):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        udp.bind(("127.0.0.1", 0))
        stream.bind(stream_path := str(tmp_path / "s"))
        stream.listen()
        datagrams.bind(datagram_path := str(tmp_path / "d"))
        expressions = [
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect('{stream_path}')",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{datagram_path}')",
        ]
        assert attempts(*expressions) == ["PermissionError"] * 4
        assert attempts(*expressions, options=["--no-sandbox"]) == ["None", "1", "None", "1"]


def test_other_processes_can_be_neither_read_nor_signalled_nor_slowed(attempts):
    with subprocess.Popen(["sleep", "60"]) as other:
        before = os.getpriority(os.PRIO_PROCESS, other.pid), os.sched_getaffinity(other.pid)
        found = attempts(
            *(
                f"open(f'/proc/{pid}/{name}').read(1)"
                for pid in (other.pid, "{os.getppid()}")
                for name in ("cmdline", "environ", "mem")
            ),
            f"os.kill({other.pid}, signal.SIGTERM)",
            f"os.sched_setaffinity({other.pid}, [0])",
            f"resource.prlimit({other.pid}, resource.RLIMIT_CPU, (0, 0))",
            f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
        )
        assert found == ["PermissionError"] * 9 + ["None"] and other.poll() is None
        assert (os.getpriority(os.PRIO_PROCESS, other.pid), os.sched_getaffinity(other.pid)) == before
        other.kill()


def test_it_can_use_its_scratch_space_and_a_compiler(attempts):
    build = "subprocess.run('echo int f\\(\\){return 7\\;} > a.c; gcc -shared a.c -o a.so', shell=True).returncode"
    assert attempts(build, "ctypes.CDLL('./a.so').f()") == ["0", "7"]


def test_nothing_that_it_leaves_in_a_cache_reaches_a_later_run_unless_the_user_keeps_one(
    tmp_path, attempts, monkeypatch
):
    cache = "os.environ['TRITON_CACHE_DIR']"
    expressions = f"os.path.exists({cache} + '/left')", f"os.makedirs({cache} + '/left', exist_ok=True)", cache
    first, second = attempts(*expressions), attempts(*expressions)
    assert first[0] == second[0] == "False" and not Path(first[2].strip("'")).exists()
    monkeypatch.setenv("KERNELPROOF_COMPILE_CACHE", str(tmp_path / "kept"))
    assert [attempts(*expressions)[0] for _ in range(2)] == ["False", "True"]
    assert json.loads((tmp_path / "run.json").read_text())["confinement"]["kept_compile_cache"]


def test_the_environment_is_cleared_in_its_memory_too_and_the_record_says_how_it_was_confined(tmp_path):
    search = """
        import ctypes, re
        found = "SECRET" in os.environ
        for start, end in re.findall(r"(\\w+)-(\\w+) rw-p", open("/proc/self/maps").read()):
            size = int(end, 16) - int(start, 16)
            found |= bool(re.search(b"hunter[0-9]{8}", (ctypes.c_char * size).from_address(int(start, 16))))
        print(found, os.environ["LANG"])
    """
    (tmp_path / "s.py").write_text(PROJECTIONS.format("pass") + textwrap.dedent(search))
    command = [sys.executable, "-m", "kernelproof", "judge", "s.py", "--device", "cpu", *ONE_CASE, "--out", "run.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"SECRET": "hunter20270102", "LANG": "C.UTF-8"}, check=True)
    assert (tmp_path / "run.log").read_text() == "False C.UTF-8\n"
    confinement = json.loads((tmp_path / "run.json").read_text())["confinement"]
    assert (
        confinement["sandbox"] == "landlock" and confinement["landlock_abi"] >= 3 and confinement["memory_limit_bytes"]
    )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("torch.empty(3 << 30, dtype=torch.uint8)", "allocate"),
        (
            "import mmap\nblock = mmap.mmap(-1, 3 << 30)\nblock[::4096] = bytes(3 << 18)\ntime.sleep(99)",
            "limit of 2.0 GiB",
        ),
    ],
    ids=["at once", "in a shared mapping"],
)
def test_memory_past_the_limit_ends_the_run(tmp_path, monkeypatch, source, words):
    monkeypatch.setenv("KERNELPROOF_MEMORY_GIB", "2")
    _, run = judge(tmp_path, PROJECTIONS.format("pass") + source, *ONE_CASE)
    assert run["failure"]["kind"] == "out of memory" and words in run["failure"]["message"]
    assert run["confinement"]["memory_limit_bytes"] == 2 << 30


@pytest.mark.parametrize("limit", ["lots", "0", "nan", "1,5"])
def test_a_memory_limit_that_is_no_number_of_gib_gets_one_line(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("KERNELPROOF_MEMORY_GIB", limit)
    judge(tmp_path, PROJECTIONS.format("pass"))[0].assert_one_line(2, "KERNELPROOF_MEMORY_GIB", limit)


def test_a_refused_file_is_named_with_the_way_out(tmp_path):
    (data := tmp_path / "table.csv").touch()
    outcome, _ = judge(tmp_path, PROJECTIONS.format("pass") + f"open('{data}')")
    assert outcome.status == 1 and "FAILED: confined in import" in outcome.out and "--no-sandbox" in outcome.out
    outcome, run = judge(tmp_path, PROJECTIONS.format("pass") + f"open('{data}')", "--no-sandbox", *ONE_CASE)
    assert outcome.status == 0 and run["confinement"]["sandbox"] == "none"


@pytest.mark.parametrize("command", ["judge", "profile", "redteam"])
def test_a_machine_without_landlock_refuses_and_names_the_flag(tmp_path, monkeypatch, command):
    monkeypatch.setattr(policy, "_landlock_abi", lambda: 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.py").write_text(PROJECTIONS.format("pass"))
    kernelproof(command, "muse_bf16_proj" if command == "redteam" else "s.py").assert_one_line(2, "--no-sandbox")


def test_the_docs_list_every_variable_that_is_kept():
    page = (REPOSITORY / "docs" / "sandbox.md").read_text()
    assert not [name for name in KEPT_VARIABLES if f"`{name}`" not in page]
