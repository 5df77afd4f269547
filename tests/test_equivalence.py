import shutil
import subprocess
import sys

import pytest

import check_equivalence
from support.archives import kernelproof


def digest(source):
    return check_equivalence.digest(check_equivalence.parse(source, "test"))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (b"x = 1  # one", b"x = (\n    1\n)"),
        (b"x = 'a'", b'x = u"a"'),
        (b"x = 0x10", b"x = 1_6"),
        (b'def f():\n    """Why."""', b"def f():\n    pass"),
        (b'"""Top."""\nx = 1', b"x = 1"),
        (b"\xef\xbb\xbfx = 1\r\n", b"x = 1\n"),
    ],
)
def test_spelling_does_not_change_a_program(a, b):
    assert digest(a) == digest(b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (b"x = 1", b"x = 1.0"),
        (b"x = 1", b"x = True"),
        (b"x = 0", b"x = None"),
        (b"x = 0.0", b"x = -0.0"),
        (b"x = 'add.f32'", b"x = 'sub.f32'"),
        (b"x = [[1], 2]", b"x = [[1, 2]]"),
        (b"x = y[1:]", b"x = y[:1]"),
        (b"if x:\n    a\nb", b"if x:\n    a\n    b"),
        (b'"""a"""\nx = __doc__', b'"""b"""\nx = __doc__'),
        (b"# coding: utf-7\n# +AAo-x = 2\n", b"# nothing\n"),
    ],
)
def test_meaning_does(a, b):
    assert digest(a) != digest(b)
    assert check_equivalence.first_difference(*(check_equivalence.parse(source, "test") for source in (a, b)))


def test_the_script_works_when_copied_out_alone(tmp_path):
    shutil.copy(check_equivalence.__file__, tmp_path)
    for name, text in {"a": "x = 1\ny = 2", "b": "# c\nx = 1\ny = 2", "c": "\n\nx = 1\ny = 3", "d": "\nx = ("}.items():
        (tmp_path / name).write_text(text)

    def run(*names):
        command = [sys.executable, "-I", "-S", "check_equivalence.py", *names]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert run("a", "b") == (0, "EQUIVALENT\n")
    assert run("a", "c") == (1, "DIFFERENT\nfirst at a:2 and c:4\n")
    assert run("a", "d") == (2, "d: not valid Python: line 2: '(' was never closed\n")
    assert run("a", "missing") == (2, "missing: No such file or directory\n")
    assert run("a")[0] == 2
    found = kernelproof("equivalent", tmp_path / "a", tmp_path / "c", "--json")
    assert (found.status, found.json()) == (1, {"equivalent": False, "first_difference": {"line_a": 2, "line_b": 4}})
