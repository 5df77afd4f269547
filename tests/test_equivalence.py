import ast
import random
import shutil
import subprocess
import sys
from pathlib import Path

import libcst as cst
import pytest

import check_equivalence
from support.archives import REPOSITORY, kernelproof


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


def differ_by_a_comment(line):
    sources = (f"@triton.jit\ndef f():\n    'Doc {n}.'  # {n}\n{line}\n".encode() for n in (1, 2))
    return check_equivalence.first_difference(*(check_equivalence.parse(source, "test") for source in sources))


@pytest.mark.parametrize(
    "line",
    [
        'x = "{f.__doc__}".format(f=f)',
        "x = inspect.getsource(f)",
        "from inspect import getsource as g",
        'x = getattr(inspect, "getsourcelines")(f)',
        'x = eval("open(__file__).read()")',
        "x = Path(__file__).read_text()",
        "x = f.fn.__code__.co_consts",
        "x = f.src",
        "import linecache",
    ],
)
def test_a_program_that_can_reach_its_text_is_compared_as_text(line):
    assert differ_by_a_comment(line) == (3, 3)


@pytest.mark.parametrize(
    "line", ['x = "{} {a.b}".format(1, a=a)', "f[grid](copy.src)", 'print("no help in the source")']
)
def test_an_ordinary_program_is_not(line):
    assert differ_by_a_comment(line) is None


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


PROGRAM = (REPOSITORY / "verify/kernelproof/rules/protocols/graph.py").read_text()


class Cosmetics(cst.CSTTransformer):
    def __init__(self, seed):
        self.random = random.Random(seed)

    def leave_Integer(self, original, node):
        return node.with_changes(value=self.random.choice([hex, oct, str])(node.evaluated_value))

    def leave_BinaryOperation(self, original, node):
        if self.random.random() < 0.5:
            return node
        opening = cst.LeftParen(cst.ParenthesizedWhitespace())
        return node.with_changes(lpar=[opening, *node.lpar], rpar=[*node.rpar, cst.RightParen()])

    def leave_SimpleString(self, original, node):
        is_docstring = node.quote == '"""'
        return node.with_changes(value=repr(str(self.random.random()) if is_docstring else node.evaluated_value))

    def leave_SimpleStatementLine(self, original, node):
        return node.with_changes(leading_lines=[cst.EmptyLine(comment=cst.Comment("# c"))] * self.random.randrange(3))


@pytest.mark.parametrize("seed", range(5))
def test_cosmetic_rewrites_never_change_the_digest(seed):
    rewritten = cst.parse_module(PROGRAM).visit(Cosmetics(seed)).code
    assert rewritten != PROGRAM and digest(rewritten.encode()) == digest(PROGRAM.encode())


def test_changing_any_one_name_number_or_operator_always_does():
    digests = [digest(PROGRAM.encode())]
    for index in range(len(list(ast.walk(ast.parse(PROGRAM))))):
        match node := list(ast.walk(tree := ast.parse(PROGRAM)))[index]:
            case ast.Name():
                node.id += "_"
            case ast.Constant(value=int() | float()):
                node.value += 1
            case ast.BinOp():
                node.op = ast.Pow()
            case _:
                continue
        digests.append(digest(ast.unparse(tree).encode()))
    assert len(set(digests)) == len(digests) > 100


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_the_digest_is_the_same_on_every_python(version, tmp_path):
    candidates = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    if not (python := candidates[0]):
        pytest.skip(f"Python {version} is not installed")
    source = (REPOSITORY / "boards/muse_decode_layer/submission.py").read_bytes()
    source += b"""x = f'{a!r:>{w}}{b:{w}}' 'c' f'' f'{d=}{e:}', "\\N{SNOWMAN}"\nclass C(D, m=1): pass\n"""
    script = "import sys, check_equivalence as c; print(c.digest(c.parse(sys.stdin.buffer.read(), '')))"
    done = subprocess.run([python, "-B", "-c", script], cwd=REPOSITORY / "verify", input=source, capture_output=True)
    assert done.stdout.decode().strip() == digest(source)
