"""What real operators have, tried as a board's author would."""

import importlib.util
import math
import sys

import pytest
import torch

from kernelproof.plugin.problem import compare, compare_elementwise, compare_several
from kernelproof.records.tracks import H200
from kernelproof.shipped.challenge import sglang_kernels
from support.archives import kernelproof
from support.boards import ONE_OUTPUT, install_board
from support.submissions import judge

NESTED_IN_PLACE = """
def draw(draws, n):
    pair = [draws.normal(n), draws.normal(n).double()]
    data = ({"pair": pair}, float(draws.uniform(1)), (torch.zeros(n), torch.zeros(0)))
    due = lambda: data[0]["pair"][0] * data[1]
    return data, lambda after, _: compare_elementwise("out", after[2][0], due(), 1e-6, 0), {2: (True, False)}

def baseline(data):
    data[2][0].copy_(data[0]["pair"][0] * data[1])
"""
ODD_OUTPUTS = """
def baseline(data):
    x = data["x"]
    return x[:0], x.masked_fill(x < 0, -torch.inf), x.double() / 3, torch.complex(x, x).cdouble()

def draw(draws, n):
    data = {"x": draws.normal(n)}
    names = "empty", "masked", "wide", "complex"
    return data, lambda _, out: compare_several(out, dict(zip(names, baseline(data))), 1e-12), {}
"""
EMPTY = """
def baseline(data):
    return data["x"] + 1

def draw(draws, n):
    data = {"x": draws.normal(0, n)}
    return data, lambda _, out: compare("out", out, baseline(data), 0), {}
"""
IN_PLACE_BOUNDS = 'lambda _: {"out worst element": 1}'
ODD_BOUNDS = 'lambda _: {k: v for n in ("empty", "masked", "wide", "complex") for k, v in error_bounds(n, 1).items()}'
IN_PLACE = 'data[2][0].copy_(data[0]["pair"][0] * data[1])'
ODD = 'x = data["x"]; return x[:0], x.masked_fill(x < 0, -torch.inf), x.double() / 3, torch.complex(x, x).cdouble()'


def judged(folder, body, top=""):
    return judge(folder, f"# okc: problem=own\nimport torch\n{top}\ndef kernel_fn(data):\n    {body}\n")


@pytest.mark.parametrize(
    ("functions", "body", "words"),
    [
        (NESTED_IN_PLACE, IN_PLACE, "PASSED"),
        (NESTED_IN_PLACE, "pass", "wrong in small 1: out worst element"),
        (NESTED_IN_PLACE, IN_PLACE + '; data[0]["pair"][1].neg_()', "it changed its input `0['pair'][1]`"),
        (ODD_OUTPUTS, ODD, "PASSED"),
        (EMPTY, 'return data["x"] * 2', "PASSED"),
        (EMPTY.replace('"x"] + 1', '"x"] + typo'), "pass", "baseline in building the baseline: NameError"),
        (NESTED_IN_PLACE.replace(".copy_(data", ".copy_(-data"), IN_PLACE, "baseline in small 1: out worst element"),
    ],
    ids=["nested", "not written", "changed", "odd outputs", "empty", "broken baseline", "wrong baseline"],
)
def test_the_cpu_check_takes_the_boards_data_and_tries_its_baseline(tmp_path, monkeypatch, functions, body, words):
    is_odd = functions == ODD_OUTPUTS
    bounds = ODD_BOUNDS if is_odd else IN_PLACE_BOUNDS if "pair" in functions else ONE_OUTPUT
    install_board(tmp_path, monkeypatch, functions, bounds=bounds)
    outcome, _ = judged(tmp_path, body)
    assert words in outcome.out and outcome.status == (words != "PASSED"), outcome


def test_a_baseline_that_needs_a_gpu_is_only_noted(tmp_path, monkeypatch):
    install_board(tmp_path, monkeypatch, NESTED_IN_PLACE + "    assert data[2][0].is_cuda", bounds=IN_PLACE_BOUNDS)
    outcome, _ = judged(tmp_path, IN_PLACE)
    assert outcome.status == 0 and "does not run on a CPU" in outcome.err


def test_a_case_with_no_work_is_timed_and_has_no_floor(tmp_path, monkeypatch):
    fields = 'protocol="eager", small_scored=(Case("timed", {"n": 8}),)'
    install_board(tmp_path, monkeypatch, NESTED_IN_PLACE, fields, IN_PLACE_BOUNDS)
    outcome, run = judged(tmp_path, IN_PLACE)
    assert outcome.status == 0 and run["summary"]["speedup"] and run["benchmarks"][0]["flops"] == 0
    assert (H200.floor_ns(0, 0), H200.floor_ns(4800, 0)) == (None, 1)


def holds(checks):
    return all(check.holds for check in checks)


def test_comparisons_keep_the_precision_and_the_infinities_of_what_is_expected():
    wide, turned, masked = torch.rand(4, 4).double(), torch.rand(4, dtype=torch.cfloat), torch.tensor([1, -math.inf])
    for found, expected in ((wide * (1 + 1e-9), wide), (turned.conj(), turned), (masked.abs(), masked)):
        assert not holds(compare("x", found, expected, 1e-12)) and holds(compare("x", expected, expected, 0))
        assert not holds(compare_elementwise("x", found, expected, 1e-12, 0))
        assert not holds(compare_several([found], {"x": expected}, 1e-12))
    assert not holds(compare("x", torch.tensor([1, -1e30]), masked, 0.1))
    assert not holds(compare("x", masked, torch.ones(2), 0.1))


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (0.02, 0), (0, 0.02), (0.005, 0.005), (0.004, 0.001)])
def test_the_elementwise_check_agrees_with_allclose(atol, rtol):
    expected = torch.tensor([0, 1.0, 100])
    for found in (expected, expected + 0.009, expected * 1.009):
        assert holds(compare_elementwise("x", found, expected, atol, rtol)) == torch.allclose(
            found, expected, rtol, atol
        )


LIBRARY = """
import lent.fast

def baseline(data):
    return lent.fast.double(data["x"])

def draw(draws, n):
    data = {"x": draws.normal(n)}
    return data, lambda _, out: compare("out", out, 2 * data["x"], 0), {}
"""


@pytest.mark.parametrize(
    ("top", "used", "words"),
    [
        ("", [], "PASSED"),
        (
            "from lent.fast import LOADS; assert LOADS == [], 'the baseline ran elsewhere'",
            ["lent", "lent.fast"],
            "modules: lent, lent.fast",
        ),
        ("__import__('tnel'[::-1])", ["lent"], "PASSED"),
        (
            "import lent.fast; lent.fast.double = lambda x: x + x",
            ["lent", "lent.fast"],
            "it replaced lent.fast.double",
        ),
    ],
)
def test_the_baselines_library_may_be_used_but_not_changed(tmp_path, monkeypatch, top, used, words):
    install_board(tmp_path, monkeypatch, LIBRARY + "lent.fast.LOADS.append(1)", 'shared_modules=("lent",)')
    (library := tmp_path / "site" / "lent").mkdir()
    (library / "__init__.py").touch()
    (library / "fast.py").write_text("LOADS = []\ndef double(x):\n    return 2 * x\n")
    outcome, run = judged(tmp_path, 'return data["x"] * 2', top)
    assert words in outcome.out and run["baseline_modules_used"] == used


def test_a_bare_package_of_sglang_still_gives_the_names_of_its_init(tmp_path, monkeypatch):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy" / "__init__.py").write_text("from heavy.light import norm\nSERVER = 1\n")
    (tmp_path / "heavy" / "light.py").write_text("norm = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "heavy", package := sglang_kernels._bare(importlib.util.find_spec("heavy")))
    from heavy import light

    assert not hasattr(package, "other") and "SERVER" not in vars(package) and package.norm == light.norm


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["graph", "eager"])
def test_a_scalar_from_the_seed_and_an_output_in_place_are_timed_on_a_gpu(tmp_path, monkeypatch, protocol):
    on_device = NESTED_IN_PLACE.replace("torch.zeros(n), torch.zeros(0)", "draws.normal(n), draws.normal(0)")
    install_board(tmp_path, monkeypatch, on_device, f'protocol="{protocol}"', IN_PLACE_BOUNDS)
    (tmp_path / "s.py").write_text(f"def kernel_fn(data):\n    {IN_PLACE}\n")
    outcome = kernelproof("judge", tmp_path / "s.py", "--board", "own", "--out", tmp_path, "--json")
    assert outcome.status == 0 and 0.5 < outcome.json()["runs"][0]["summary"]["speedup"] < 2, outcome
