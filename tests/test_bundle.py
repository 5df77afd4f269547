import pytest

from kernelproof.errors import InputError
from kernelproof.solution.bundle import bundle
from support.archives import MOE, kernelproof
from support.suites import BOARDS

BOARD = BOARDS["muse_attention_decode"]
ENTRY = "from muse_kernels.a import double\n\ndef kernel_fn(data):\n    return double(data)\n"


def library(folder, entry=ENTRY, **modules):
    (folder / "boards").mkdir()
    (folder / "boards" / f"{BOARD.name}.py").write_text(entry)
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def test_a_bundle_has_just_what_is_used_with_its_comments(tmp_path):
    a = '"""About a."""\nimport math\nimport os\nfrom muse_kernels.b import TWO\n\n'
    a += "def double(unused):\n    return TWO * math.floor(unused)  # why\n\ndef unused():\n    return os\n"
    source = bundle(
        BOARD.name, BOARD.entry_points, library(tmp_path, a=a, b="# the reason\nONE, TWO = 1, 2\nTHREE = 3\n")
    ).decode()
    assert source.startswith(f"# okc: problem={BOARD.name}\n# Generated")
    assert all(kept in source for kept in ("# About a.", "# why"))
    assert not any(dropped in source for dropped in ("import os", "def unused", "THREE", "from muse_kernels"))
    exec(source, names := {})
    assert names["kernel_fn"](3.5) == 6


def test_two_definitions_of_one_name_are_refused(tmp_path):
    entry = ENTRY.replace("double(data)", "double(N)") + "N = 1\n"
    with pytest.raises(InputError, match="`N` means one thing"):
        bundle(BOARD.name, BOARD.entry_points, library(tmp_path, entry, a="N = 2\ndef double(x):\n    return N * x\n"))


def test_a_name_is_found_in_every_scope_that_reads_the_global(tmp_path):
    a = "A, Z = 1, 0\nB = 2\nC: int = 3\nD = E = 4\nF = 5\n\ndef same(f):\n    return f\n\n"
    a += "class Plan:\n    size: int = A\n\n    def twice(self):\n        return [B * x for x in (1,)][0]\n\n"
    a += "@same\ndef double(x, F=C):\n    return (lambda: Plan.size + Plan().twice() + E + F + x)()\n"
    exec(bundle(BOARD.name, BOARD.entry_points, library(tmp_path, a=a)), names := {})
    assert names["kernel_fn"](0) == 10 and "F" not in names


@pytest.mark.parametrize(
    ("a", "words"),
    [
        ("def double(", "a.py: not valid Python: line 1"),
        ("from math import *", "star and relative imports"),
        ("from . import b", "star and relative imports"),
        ("import muse_kernels.b", "to bundle it"),
        ("print()", "only imports, definitions and assignments"),
        ("N = 2; double = abs", "a.py:1: two statements on one line"),
        ("half = abs", "defines no `double`"),
    ],
)
def test_what_cannot_be_bundled_is_named(tmp_path, a, words):
    with pytest.raises(InputError, match=words):
        bundle(BOARD.name, BOARD.entry_points, library(tmp_path, a=a))


def test_check_notices_an_outdated_board(archive):
    with (archive / "boards" / MOE / "submission.py").open("a") as file:
        file.write("EXTRA = 1\n")
    outcome = kernelproof("bundle", MOE, "--check", "--archive", archive)
    assert (outcome.status, outcome.out) == (1, f"{MOE}: outdated\n")


def test_check_names_a_published_file_that_is_not_python(archive):
    (path := archive / "boards" / MOE / "submission.py").write_text("def (\n")
    kernelproof("bundle", MOE, "--check", "--archive", archive).assert_one_line(2, path, "not valid Python")
