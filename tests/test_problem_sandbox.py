"""A problem's code is a stranger's too. It runs only in confined processes, and never in the command's own."""

import json
import os
import socket
import textwrap

import pytest

from support.archives import kernelproof
from support.problems import PLAIN, PLAIN_SOLUTION, Example, judged, judged_plain

ATTEMPTS = """
import json, os, socket

def is_refused(act):
    try:
        act()
    except PermissionError:
        return True
    return False

REFUSED = dict(
    reading=is_refused(lambda: open({secret!r}).read()),
    writing=is_refused(lambda: open({secret!r} + ".new", "w")),
    connecting=is_refused(lambda: socket.create_connection(("127.0.0.1", {port}))),
    signalling=is_refused(lambda: os.kill({pid}, 0)),
    environment="USERS_TOKEN" not in os.environ,
)
"""
# A worker's runners do whatever it asks, so each is asked to read the user's file.
THROUGH_THE_RUNNERS = """
import gc, pickle
from kernelproof.judge.runner.main import Spare

class Reading:
    def __reduce__(self):
        return open, ({secret!r},)

for connection in {{own.connection for own in gc.get_objects() if type(own) is Spare}}:
    connection.send_bytes(pickle.dumps(Reading()))
    print("runner:", "PermissionError" in json.loads(connection.recv_bytes())["cause"]["message"])
"""
ACTS = ("reading", "writing", "connecting", "signalling", "environment")


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setenv("USERS_TOKEN", "1")
    (path := tmp_path / "secret.txt").write_text("the user's")
    return str(path)


@pytest.fixture
def attempts(secret):
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield ATTEMPTS.format(secret=secret, port=server.getsockname()[1], pid=os.getpid())


@pytest.mark.parametrize(("options", "is_confined"), [([], True), (["--no-sandbox"], False)])
def test_the_worker_and_the_baselines_runner_are_confined(attempts, options, is_confined, tmp_path):
    problem = f"{PLAIN}{attempts}print(json.dumps(REFUSED))"
    outcome, _ = judged_plain(tmp_path, problem, PLAIN_SOLUTION.format(1), "--quick", *options)
    printed = [json.loads(line) for line in (tmp_path / "run.log").read_text().splitlines() if line.startswith("{")]
    assert printed == [dict.fromkeys(ACTS, is_confined)] * 2, outcome


def test_a_problem_cannot_leave_the_sandbox_through_a_runner(secret, tmp_path):
    problem = f"import json\n{PLAIN}{THROUGH_THE_RUNNERS.format(secret=secret)}"
    judged_plain(tmp_path, problem, PLAIN_SOLUTION.format(1), "--case", "test")
    answers = [line for line in (tmp_path / "run.log").read_text().splitlines() if line.startswith("runner:")]
    assert answers == ["runner: True"] * 2


def test_a_boards_folder_is_confined_as_its_cases_are_read(attempts, tmp_path):
    assert kernelproof("new-board", "stranger", "--out", tmp_path / "board").status == 0
    cases = (package := tmp_path / "board" / "src" / "stranger") / "cases.py"
    cases.write_text(cases.read_text() + textwrap.dedent(attempts) + "raise SystemExit(REFUSED)")
    outcome, _ = judged(Example(package, package / "starter.py"))
    outcome.assert_one_line(2, "the board could not be loaded", dict.fromkeys(ACTS, True))


def test_a_problem_that_hangs_ends_at_the_time_limit(tmp_path):
    _, run = judged_plain(tmp_path, f"{PLAIN}import time; time.sleep(999)", PLAIN_SOLUTION.format(1), "--time-limit", 1)
    assert run["failure"]["message"] == "set-up took more than 1 s"
