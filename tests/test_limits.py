import json
import os
from pathlib import Path

import pytest

import check_equivalence
from kernelproof.archive.signatures import Signers
from kernelproof.errors import InputError
from kernelproof.records.files import read_text
from kernelproof.solution.sources import read_solution, solution_of_folder
from support.archives import REPOSITORY, kernelproof

MANIFEST = "board = 'b'\nentry = 'main.py'\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def two_gigabytes(path):
    path.touch()
    os.truncate(path, 2**31)


UNREADABLE = [
    (two_gigabytes, "larger than the limit of"),
    (os.mkfifo, "is a pipe, a socket or a device"),
    (lambda path: path.symlink_to(os.devnull), "is a pipe, a socket or a device"),
    (lambda path: path.symlink_to(path.name), "Too many levels of symbolic links"),
    (Path.mkdir, "Is a directory"),
]


@pytest.mark.parametrize(("make", "words"), UNREADABLE)
@pytest.mark.parametrize("command", ["equivalent f f", "redact f", "score f", "compare f f"])
def test_a_command_refuses_what_is_no_small_plain_file(command, make, words):
    make(Path("f"))
    kernelproof(*command.split()).assert_one_line(2, words)


@pytest.mark.parametrize(("make", "words"), UNREADABLE)
def test_the_lone_script_refuses_what_is_no_small_plain_file(make, words, capsys):
    make(Path("f"))
    assert check_equivalence.main(["f", "f"]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("make", "words"), UNREADABLE)
def test_a_list_of_signers_must_be_a_small_plain_file(make, words):
    make(Path("f"))
    with pytest.raises(InputError, match=words):
        Signers.read(Path("f"), Path("archive"))


@pytest.mark.parametrize("source", ["-" * 100_000 + "1", "1" + "+1" * 20_000], ids=["signs", "sums"])
def test_a_program_too_deep_for_the_parser_is_not_called_invalid(source):
    Path("f").write_text(source)
    kernelproof("equivalent", "f", "f").assert_one_line(2, "nested too deeply")


def test_a_diff_has_a_limit_of_lines():
    Path("f").write_text("\n" * 50_001)
    kernelproof("equivalent", "f", "f", "--diff").assert_one_line(2, "limit for --diff is 50,000")


def test_the_lone_script_sends_no_escapes_to_the_terminal(capsys):
    check_equivalence.main(["\x1b[2J", "b"])
    assert capsys.readouterr().err == "\\x1b[2J: No such file or directory\n"


def run_of(cases=1, samples=2, load="decode", sample=9):
    timing = {"baseline_runs_ns": [9] * samples, "runs_ns": [sample] * samples, "replay_overhead": {"overhead_ns": 0}}
    return json.dumps({"benchmarks": [{"case": {"load": load, "weight": 1, "n": n}, **timing} for n in range(cases)]})


@pytest.mark.parametrize("command", ["score f", "compare f f"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lambda: run_of(samples=10_001), "10,001 samples; the limit is 10,000"),
        (lambda: run_of(cases=11, samples=10_000), "110,000 samples of each side; the limit is 100,000"),
        (lambda: run_of(cases=1001), "1,001 cases; the limit is 1,000"),
        (lambda: run_of(load="x" * 1001), "limit of 1,000 characters"),
        (lambda: run_of(sample=5e-324), "too close to zero"),
        (lambda: json.dumps({"benchmarks": [0] * 500_000}), "limit of 500,000 values"),
        (lambda: json.dumps({"benchmarks": [{}] * 50_000}), "limit of 50,000 lists and objects"),
        (lambda: '{"note": 1e999}', "limit of 1e+100"),
        (lambda: '{"note": -1' + "0" * 400 + "}", "limit of 1e+100"),
        (lambda: '{"note": 1' + "0" * 5000 + "}", "4300 digits"),
        (lambda: r'{"note": "\ud800"}', "surrogate"),
        (lambda: r'{"\udc00": 1}', "surrogate"),
    ],
)
def test_a_run_over_a_limit_is_refused(command, text, words):
    Path("f").write_text(text())
    kernelproof(*command.split()).assert_one_line(2, words)


def test_a_run_of_as_many_cases_as_the_limit_is_scored():
    Path("f").write_text(run_of(cases=1000, load="\N{ROCKET}", sample=3))
    assert kernelproof("score", "f", "--json").json()["speedup"] == pytest.approx(3)


def test_the_limit_of_cases_holds_for_our_own_runs_too():
    run = json.loads((REPOSITORY / "results/muse_moe_w4a16/run.json").read_bytes())
    case = run["benchmarks"][0] | {"runs_ns": [], "baseline_runs_ns": [], "peer": None}
    Path("f").write_text(json.dumps(run | {"benchmarks": [case] * 1001}))
    kernelproof("compare", "f", "f").assert_one_line(2, "the limit is 1,000")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("a = " + "[" * 2000 + "]" * 2000, "limit of 32 levels"),
        ("format_version" + ".a" * 1100 + " = 1", "limit of 32 levels"),
        ("format_version = 0x" + "f" * 5000, r"limit of 1e\+100"),
        ("a = 1" + "0" * 5000, "not valid TOML"),
        ("#" * 10_000, "limit of 10,000 bytes"),
    ],
    ids=["lists", "keys", "hexadecimal", "decimal", "size"],
)
def test_a_manifest_over_a_limit_is_refused(more, words):
    with pytest.raises(InputError, match=words):
        solution_of_folder(Path("s"), {"solution.toml": (MANIFEST + more).encode(), "main.py": b""})


@pytest.mark.parametrize(
    ("name", "words"),
    [("a/" * 16 + "b.py", "limit of 16 levels"), ("a" * 256, "limit of 255 bytes"), ("main.py/a", "file and a folder")],
    ids=["deep", "long", "clash"],
)
def test_a_path_that_could_not_be_unpacked_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        solution_of_folder(Path("s"), {"solution.toml": MANIFEST.encode(), "main.py": b"", name: b""})


def test_empty_folders_count_as_levels():
    Path("s", *"a" * 17).mkdir(parents=True)
    with pytest.raises(InputError, match="limit of 16 levels"):
        read_solution(Path("s"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, line_end):
    Path("f").write_text("a\né\n", encoding=encoding, newline=line_end)
    assert read_text(Path("f")) == "a\né\n"


def test_text_in_another_encoding_is_refused():
    Path("f").write_text("café\n", encoding="latin-1")
    with pytest.raises(InputError, match="not UTF-8 or UTF-16"):
        read_text(Path("f"))
