import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.archives import REPOSITORY, kernelproof

ORIGINAL, COPY = Path("a.py"), Path("a.redacted.py")


@pytest.fixture
def redact(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *options):
        ORIGINAL.write_bytes(source)
        return kernelproof("redact", ORIGINAL, *options)

    return run


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (b"# secret\n# open\nx  =  1  # secret\ny = 2  # open\n", b"# open\nx  =  1\ny = 2  # open\n"),
        (b"x = [\n    # secret\n    1,  # secret\n]\n", b"x = [\n    1,\n]\n"),
        (b"x = '# secret'\n", b"x = '# secret'\n"),
        (b'"""A secret."""\nx = 1\n', b"x = 1\n"),
        (b'"""A secret."""  # open\n', b"# open\n"),
        (b'def f():\n\t# open\n\t"""A\n\tsecret."""  # too\n\tx = 1\n', b"def f():\n\t# open\n\t# too\n\tx = 1\n"),
        (b'class C:\n  "secret"\n', b"class C:\n  pass\n"),
        (b'async def f(): "sec" "ret"\n', b"async def f(): pass\n"),
        (b'def f():\n  "secret"; x = 1\n', b"def f():\n  x = 1\n"),
        (b'def f():\n  "secret"\n  "next"\n', b'def f():\n  """"""\n  "next"\n'),
        (b'def f():\n  "open"\n', b'def f():\n  "open"\n'),
        (b"\xef\xbb\xbfx = 1  # secret\r\ny = 2\n# secret\r\nz = 3", b"\xef\xbb\xbfx = 1\r\ny = 2\nz = 3"),
        (b"x = 1  # open\\\n", b"x = 1  # open\\\n"),
        (b"# secret\rx = 1\r", b"x = 1\r"),
        (b"# coding: latin-1\nx = '\xe9'  # secret\n", b"# coding: latin-1\nx = '\xe9'\n"),
    ],
)
def test_what_matches_goes_and_every_other_byte_stays(redact, source, expected):
    redact(source, "--pattern", "secret")
    assert (COPY.read_bytes(), ORIGINAL.read_bytes()) == (expected, source)


@pytest.mark.parametrize("top", [b"# okc: problem=b\n", b"#!/bin/python\n# -*- coding: utf-8 -*-\n"])
def test_with_no_pattern_only_the_lines_that_a_program_reads_stay(redact, top):
    found = redact(top + b"# one\n'Doc.'\nx = 1  # two\n", "--json")
    assert COPY.read_bytes() == top + b"x = 1\n"
    assert found.json() == {"out": "a.redacted.py", "equivalent": True, "comments": 2, "docstrings": 1}


def test_a_published_solution_can_be_redacted(redact):
    redact((REPOSITORY / "boards/paged_sparse_gqa/submission.py").read_bytes())
    assert kernelproof("equivalent", ORIGINAL, COPY).out == "EQUIVALENT\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"# secret\nx = __file__\n", "line 2 names `__file__`"),
        (b"'secret'\nx = __doc__\n", "may read its docstrings"),
        (b"@torch.jit.script\ndef f(x):\n  # type: (secret) -> int\n  return x\n", "TorchScript"),
        (b"# secret\n# okc: problem=b\n", "names a board"),
        (b"# secret\n\n# coding: latin-1\nx = '\xc3\xa9'\n", "would differ"),
    ],
)
def test_a_copy_that_is_another_program_is_not_written(redact, source, words):
    redact(source, "--pattern", "secret").assert_one_line(1, words)
    assert not COPY.exists()


@pytest.mark.parametrize("make", [os.symlink, os.link])
def test_the_original_is_not_replaced_under_any_name(redact, make):
    ORIGINAL.touch()
    make(ORIGINAL, "other.py")
    for name in (ORIGINAL, "other.py", "missing/../a.py"):
        redact(b"# secret\n", "--out", name).assert_one_line(2, "replaces no file")
    assert ORIGINAL.read_bytes() == b"# secret\n"


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (b"x = 1", ["--pattern", "("], "not a regular expression"),
        (b"x = 1", ["--out", "run.json"], "ends in .py"),
        (b"x = (", [], "not valid Python"),
        (b"x = 1" + b" + 1" * 900, [], "nested too deeply"),
        (b"x = a" + b" and a" * 20_000, [], "nested too deeply"),
        (b"import a" + b".a" * 1000, [], "limit is 200 levels"),
        (b"#" * 1_000_001, [], "limit of 1,000,000 bytes"),
    ],
    ids=["pattern", "out", "syntax", "sums", "conditions", "dots", "size"],
)
def test_bad_input_gets_one_line(redact, source, options, words):
    redact(source, *options).assert_one_line(2, words)


def test_loading_the_command_does_not_import_libcst():
    script = "import sys, kernelproof.cli.redact; sys.exit('libcst' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
