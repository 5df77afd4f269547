import ast
import random
import shutil
import subprocess
import sys
from pathlib import Path

import libcst as cst
import pytest

import check_equivalence
from kernelproof.solution.equivalence import is_same_program
from kernelproof.solution.sources import solution_of_folder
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
        "x = open('kernels/submission.py').read()",
        # A kernel's text, under whatever name the kernel has.
        "x = f.fn.src",
        "k = f\nx = k.raw_src",
        "k = triton.jit(g)\nx = k.src",
        "from triton import jit as j\nx = j(g).src",
        "x = [k.src for k in (f,)]",
        "x = getattr(f, 'src')",
        "x = operator.attrgetter('fn.src')(f)",
        "x = '{0.src}'.format(f)",
        "x = f[grid](y).src.fn.src",
        "x = f.parse()",
        "x = hash(f)",
        "x = vars(f)",
        "@register\n@triton.jit\ndef g(): pass\nx = registered[0].src",
        "match f:\n    case object(src=x): pass",
        # Tracebacks and frames.
        "x = traceback.format_exception(error)",
        "from traceback import *",
        "import traceback as t",
        "x = inspect.stack()",
        "from inspect import stack",
        "x = error.__traceback__",
        "x = repr(sys._getframe())",
        "x = repr(f.fn.__code__)",
        "x = caught[0].lineno",
        # Computed text.
        "x = eval('f.__d' + 'oc__')",
        "run = exec",
        "x = compile(text, '', 'eval')",
        "x = builtins.eval(text)",
        "x = getattr(f, '__d' + 'oc__')",
        "x = getattr(f, f'__{part}__')",
        "x = getattr(f, '__cod__'[::-1])",
        "x = getattr(f, b'__doc__'.decode())",
        "name = a + b\nx = getattr(f, name)",
        "name = '__d'\nname += 'oc__'\nx = getattr(f, name)",
        "names = []\nnames.append(a + b)\nx = [getattr(f, name) for name in names]",
        "def get(o, name): return getattr(o, name)\nx = get(f, a + b)",
        "def get(o, name): return getattr(o, name)\nx = get(f, name=a + b)",
        "def get(o, *names): return getattr(o, names[0])\nx = get(f, a + b)",
        "def get(name): return getattr(f, name)\nx = map(get, [a + b])",
        "class C:\n    def __init__(self, name): self.x = getattr(f, name)\nC(a + b)",
        "x = [getattr(f, name) for name in dir(f)]",
        "get = getattr",
        "x = f.__getattribute__(a + b)",
        "x = operator.attrgetter(a + b)(f)",
        "x = (a + b).format(f)",
        "x = str.format(a + b, f)",
        "x = globals()[a + b]",
        "x = C.__dict__[a + b]",
        "x = importlib.import_module(a + b)",
        "x = sys.modules[__name__]",
    ],
)
def test_a_program_that_can_reach_its_text_is_compared_as_text(line):
    assert differ_by_a_comment(line) == (3, 3)


@pytest.mark.parametrize(
    "line",
    [
        'x = "{} {a.b}".format(1, a=a)',
        "f[grid](copy.src)",
        "from triton import jit\nf[grid](batch.src, src)",
        'print("no help in the source")',
        "model.eval()\nmode = 'eval'",
        "x = torch.compile(model), re.compile('a'), torch.stack(xs), model.modules()",
        "from torch import compile\nx = compile(model)",
        "x = getattr(y, name)",
        "x = [getattr(y, name) for name in ('q', 'k', 'v')]",
        "x = [getattr(y, name) for name in y._fields]",
        "x = getattr(self, f'weight_{index}')",
        "@torch.no_grad()\ndef pick(y, name): return getattr(y, name)\nx = pick(torch.ones(1), 'T')",
        "class C:\n    def __init__(self, name='relu'): self.act = getattr(F, name)\nC('gelu')",
        "import inspect\nx = inspect.signature(g)",
        "x = f.warmup(y).src.signature",
        "x = f.warmup(y), '{ .reg .b32 src; mov.b32 src, $1; }'",
        "x = 1  # type: int",
        "x = torch.jit.script(g)  # type: ignore[misc]",
    ],
)
def test_an_ordinary_program_is_not(line):
    assert differ_by_a_comment(line) is None


def test_no_published_solution_is_compared_as_text():
    lone = [[path] for path in REPOSITORY.glob("boards/*/submission.py")]
    folders = [list(folder.rglob("*.py")) for folder in REPOSITORY.glob("boards/**/solution")]
    reasons = [check_equivalence.text_reader(*map(check_equivalence.parse_file, paths)) for paths in lone + folders]
    assert set(reasons) == {None}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("# type: (int) -> int", "# type: (float) -> float"),
        ("# nothing", "# type: (float) -> float"),
        ("# type: (float) -> float", "# nothing"),
        ("# nothing", "#type: (float) -> float"),
        ("'Doc.'", "'''\n    # type: (float) -> float\n    '''"),
    ],
)
def test_a_type_comment_counts_under_torchscript(a, b):
    sources = (f"@torch.jit.script\ndef f(x):\n    {line}\n    return x\n".encode() for line in (a, b))
    assert check_equivalence.first_difference(*(check_equivalence.parse(source, "test") for source in sources))


@pytest.mark.parametrize(
    ("main", "neighbour", "is_same"),
    [
        ("from part import k\nk[grid](x)", "@triton.jit\ndef k(): pass", True),
        ("from part import k\nx = k.src", "@triton.jit\ndef k(): pass", False),
        ("import part\nx = part.k.src", "@triton.jit\ndef k(): pass", False),
        ("from part import g, name\nx = getattr(g, name)", "name = a + b", False),
        ("from part import g\nx = torch.jit.script(g)", "def g(x): pass  # type: (int) -> None", False),
    ],
)
def test_a_comment_counts_if_another_module_can_reach_it(main, neighbour, is_same):
    def solution(comment):
        files = {"solution.toml": "board = 'b'\nentry = 'main.py'", "main.py": main, "part.py": neighbour + comment}
        return solution_of_folder(Path("s"), {name: text.encode() for name, text in files.items()})

    assert is_same_program(solution(" # one"), solution(" # two")) == is_same


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(a, b, *options):
        Path("a").write_bytes(a)
        Path("b").write_bytes(b)
        return kernelproof("equivalent", "a", "b", *options)

    return compare


def test_a_difference_in_the_text_alone_comes_with_its_reason(pair):
    found = pair(b"# one\nx = __file__", b"# two\nx = __file__")
    assert found.out == "DIFFERENT\nfirst at a:1 and b:1\ncomments and layout count, because line 2 names `__file__`\n"


def test_the_diff_shows_comments_and_leaves_the_verdict_alone(pair):
    found = pair(b"# one\nx = 1\n", b"x = 1\r\n# two\r\n", "--diff")
    assert (found.status, found.out) == (0, "EQUIVALENT\n--- a\n+++ b\n@@ -1,2 +1,2 @@\n-# one\n x = 1\n+# two\n")


def test_the_diff_sends_no_escapes_to_the_terminal(pair):
    assert pair(b"", "# \x1b[2J\u202e".encode(), "--diff").out.endswith("+# \\x1b[2J\\u202e\n")


def test_the_diff_in_json_has_the_lines_as_they_are(pair):
    assert pair(b"", b"# \x1b", "--diff", "--json").json()["diff"] == ["--- a", "+++ b", "@@ -0,0 +1,1 @@", "+# \x1b"]


def test_a_diff_that_runs_out_of_steps_still_has_every_change(pair, monkeypatch):
    monkeypatch.setattr("kernelproof.solution.diff.MOST_STEPS", 0)
    lines = pair(b"a\nb\nc\nd\ne\n", b"a\nB\nc\nD\ne\n", "--diff", "--json").json()["diff"][3:]
    assert lines == [" a", "-b", "-c", "-d", "-e", "+B", "+c", "+D", "+e"]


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


def test_a_source_in_utf_16_is_refused_by_that_name():
    with pytest.raises(check_equivalence.SourceError, match="is saved as UTF-16"):
        digest("x = 1".encode("utf-16"))
