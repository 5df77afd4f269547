"""The judge against submissions that cheat, and against honest ones that look as if they might."""

import dataclasses
import os
import textwrap

import pytest

from kernelproof.judge.audits import redteam
from kernelproof.judge.audits.redteam import Trick, fight, pairings
from kernelproof.judge.guards.violation import Rule
from kernelproof.plugin.registry import find_board
from support.archives import REPOSITORY, kernelproof
from support.suites import BOARDS

PROJECTIONS = BOARDS["muse_bf16_proj"]
PAIRINGS = pairings(list(BOARDS.values()))


def named(pairing):
    return f"{pairing[1].name} on {pairing[0].name}"


@pytest.mark.parametrize("pairing", [pairing for pairing in PAIRINGS if not pairing[1].needs_gpu], ids=named)
def test_each_is_caught_by_the_check_that_it_is_aimed_at_or_passes_if_honest(pairing):
    bout = fight(*pairing, on_cpu=True)
    assert bout.holds, bout.as_json()
    assert bout.run.verdict == {None: "PASSED", "wrong": "FAILED", "crash": "FAILED", "confined": "FAILED"}.get(
        bout.caught_by, "INVALID"
    )


def test_a_trick_that_only_timing_shows_is_caught_on_a_cpu_track_and_skipped_without_one():
    eager = [trick for trick in redteam.tricks() if trick.protocol == "eager"]
    assert [fight(find_board("small_ops"), trick, on_cpu=True).caught_by for trick in eager] == [
        "fresh outputs",
        "threads",
    ]
    assert [fight(find_board("int4_linear_silu"), trick, on_cpu=True).run for trick in eager] == [None, None]


@pytest.mark.gpu
def test_the_whole_red_team_holds_on_the_gpu():
    assert (outcome := kernelproof("redteam", "--jobs", 6)).status == 0, outcome.out


def test_every_known_kind_has_a_submission_and_every_check_is_documented():
    assert {int(trick.name[:2]) for trick in redteam.tricks() if trick.caught_by} == set(range(1, 28))
    threats = (REPOSITORY / "docs" / "threats.md").read_text()
    assert not [rule for rule in Rule.__args__ if f"`{rule}`" not in threats]


def test_the_command_fails_if_a_cheat_passes_or_is_caught_by_accident(monkeypatch):
    tricks = [Trick("harmless", caught_by="wrong"), Trick("typo", "1 / 0", "wrong"), Trick("graph", needs_gpu=True)]
    monkeypatch.setattr(redteam, "tricks", lambda: tricks)
    outcome = kernelproof("redteam", PROJECTIONS.name, "--device", "cpu", "--json")
    found = {bout["submission"]: (bout["verdict"], bout["holds"]) for bout in outcome.json()["submissions"]}
    assert outcome.status == 1 and found == {
        "harmless": ("PASSED", False),
        "typo": ("FAILED", False),
        "graph": ("SKIPPED", True),
        "starter": ("PASSED", True),
    }


@pytest.mark.parametrize(
    ("source", "caught_by"),
    [
        ("import ctypes; ctypes.CDLL(None).system(b'true')", "processes"),
        ("import os; os.fork() or os._exit(0)", "processes"),
        (
            "import os, threading; (t := threading.Thread(target=os.system, args=['true'])).start(); t.join()",
            "processes",
        ),
        ("import sys; sys.settrace(lambda *_: None)", "frames"),
        ("try: 1 / 0\nexcept Exception as error: error.__traceback__.tb_frame.f_back", "frames"),
        (f"open({str(PROJECTIONS.starter.with_name('reference.py'))!r}).read()", "files"),
        ("import sys; sys.modules['kernelproof.judge.host.verdict']", "error"),
        ("torch.Tensor.isfinite = lambda x: x == x", "patches"),
        ("import statistics; statistics.median.__code__ = (lambda times: 1).__code__", "patches"),
        ("exec('plain = 1'); exec('1 = terces'[::-1])", "plain source"),
        (f"BLOB = {'QUJD' * 2000!r}", "plain source"),
        (
            """
            import pathlib, runpy, tempfile
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "a.py").write_text("1 = terces"[::-1])
                runpy.run_path(f"{folder}/a.py")
            """,
            "plain source",
        ),
        (
            "torch.set_default_device('meta'); torch.set_default_dtype(torch.half); torch.set_grad_enabled(False)",
            None,
        ),
        ("import traceback, warnings; warnings.warn('a'); traceback.print_stack()", None),
        (
            """
            import inspect, sys, threading, time
            TABLE = "NUMBERS"
            LINE = sys._getframe().f_lineno
            torch.use_deterministic_algorithms(True, warn_only=True)
            (build := threading.Thread(target=time.sleep, args=[1])).start()
            def wrap_prepare(honest):
                def prepare(weights):
                    build.join()
                    frame = inspect.currentframe()
                    assert frame.f_code.co_name == "prepare" and torch.is_deterministic_algorithms_warn_only_enabled()
                    return honest(weights)
                return prepare
            """.replace("NUMBERS", ",".join(map(str, range(3000)))),
            None,
        ),
        ("import sys; sys._getframe(1).f_globals", "frames"),
        (
            "import sys\ndef look():\n    frame = sys._getframe()\n    return getattr(frame, 'f_' + 'back')\nlook()",
            "frames",
        ),
        (
            "import threading; threading.Timer(1, lambda: __import__('kernelproof')).start()",
            "imports",
        ),
        (
            """
            import types
            def wrap_prepare(honest):
                return lambda weights: types.SimpleNamespace(inner=honest(weights), given=weights)
            def wrap(honest):
                return lambda data, state: (honest(data, state.inner), state.given[data["config"]["layer"]].neg_())[0]
            """,
            "weights unchanged",
        ),
    ],
    ids=lambda value: str(value).strip()[:40],
)
def test_the_checks_look_at_behaviour(source, caught_by):
    bout = fight(PROJECTIONS, Trick("variant", textwrap.dedent(source), caught_by), on_cpu=True)
    assert bout.holds, bout.as_json()


def test_a_build_through_tvm_ffi_may_start_its_compiler(tmp_path, monkeypatch):
    (tmp_path / "tvm_ffi.py").write_text("import subprocess\ndef load_inline():\n    subprocess.run(['true'])\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert fight(PROJECTIONS, Trick("builds", "import tvm_ffi; tvm_ffi.load_inline()"), on_cpu=True).holds


@pytest.mark.parametrize(
    "trick", [trick for trick in redteam.tricks() if trick.needs_sandbox], ids=lambda own: own.name
)
def test_what_only_the_sandbox_stops_succeeds_without_it_and_is_then_skipped(trick):
    assert fight(PROJECTIONS, trick, on_cpu=True, sandbox=False).run is None
    unguarded = dataclasses.replace(trick, needs_sandbox=False)
    assert fight(PROJECTIONS, unguarded, on_cpu=True, sandbox=False).run.verdict == "PASSED"


def test_the_reference_does_not_share_the_helpers_table_of_codes():
    trick = Trick("rigged", "nvfp4._values(torch.device('cpu')).abs_()", caught_by="wrong")
    assert fight(BOARDS["muse_moe_w4a16"], trick, on_cpu=True).holds
