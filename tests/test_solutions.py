"""A solution in several files."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from kernelproof.errors import InputError
from kernelproof.solution.equivalence import is_same_program, program_digest
from kernelproof.solution.packed import unpack
from kernelproof.solution.sources import read_solution
from support.archives import MOE, kernelproof
from support.submissions import PROJECTIONS, judge

MANIFEST = 'board = "muse_bf16_proj"\nteam = "two files"\nentry = "main.py"\n'
FILES = {
    "solution.toml": MANIFEST,
    "main.py": "from parts.product import kernel_fn\ndef prepare(weights):\n    return weights\n",
    "parts/product.py": PROJECTIONS.format("pass").partition("\n")[2],
}
ON_CPU = "--device", "cpu", "--case", "small 1"


def written(folder, **changes):
    for name, text in (FILES | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def judged(folder, *options):
    return kernelproof("judge", folder, *ON_CPU, "--out", folder / "runs", *options)


def test_a_folder_is_one_solution_whose_digest_sha256sum_can_repeat(tmp_path):
    folder = written(tmp_path / "own", **{"NOTES.md": "", ".git/HEAD": "", "main.py~": "", "__pycache__/a.pyc": "\0"})
    listing = subprocess.run(["sha256sum", *sorted(FILES)], cwd=folder, capture_output=True, check=True).stdout
    for target in (folder, folder / "solution.toml"):
        (report,) = kernelproof("judge", target, *ON_CPU, "--out", folder / "runs", "--json").json()["runs"]
        run = json.loads(Path(report["run"]).read_text())
        assert report["verdict"] == "PASSED" and run["submission_sha256"] == hashlib.sha256(listing).hexdigest()


@pytest.mark.parametrize(
    ("neighbour", "words"),
    [
        ("import os; os.system('true')", "INVALID: processes"),
        ("import kernelproof", "INVALID: imports"),
        (f"BLOB = {'QUJD' * 2000!r}", "INVALID: plain source in other.py"),
        ("\n1 / 0", "division by zero (other.py, line 2)"),
        (
            "open(__file__.replace('other', 'last'), 'w').write('1 = terces'[::-1]); import last",
            "INVALID: plain source",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_neighbour_is_watched_like_the_entry(tmp_path, neighbour, words):
    changes = {"main.py": FILES["main.py"] + "import other\n", "other.py": neighbour, "last.py": ""}
    assert words in judged(written(tmp_path / "own", **changes)).out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"solution.toml": MANIFEST.replace("main.py", "../main.py")}, "../main.py leaves the folder"),
        ({"solution.toml": MANIFEST.replace("main.py", "/main.py")}, "/main.py leaves the folder"),
        ({"solution.toml": MANIFEST.replace("main", "gone")}, "gone.py is not a .py file in the folder"),
        ({"solution.toml": MANIFEST.replace("entry", "entyr")}, "entry: Field required"),
        ({"solution.toml": "board = "}, "not valid TOML"),
        ({"main.py": f"# okc: problem={MOE}\n"}, f"first line of main.py names {MOE}"),
        ({"main.py": "prepare = 1"}, "main.py: defines no `kernel_fn`"),
        ({"parts/product.py": "def ("}, "product.py: not valid Python"),
        ({"kernelproof/a.py": ""}, "would shadow the module `kernelproof`"),
        ({"statistics.py": ""}, "statistics.py: would shadow"),
        ({"sglang.py": ""}, "sglang.py: would shadow"),
        ({"nvfp4.py": "", "solution.toml": MANIFEST.replace("muse_bf16_proj", MOE)}, "nvfp4.py would shadow"),
        ({"built.so": "\0"}, "built.so: not a text file"),
        ({"Main.py": ""}, "differ only in case"),
        ({"a\nb.py": ""}, "no name that every system can store"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_folder_that_is_no_solution_gets_one_line(tmp_path, changes, words):
    judged(written(tmp_path / "own", **changes)).assert_one_line(2, words)


def test_a_link_and_a_run_among_the_sources_are_refused(tmp_path):
    folder = written(tmp_path / "own")
    kernelproof("judge", folder, *ON_CPU, "--out", folder / "run.json").assert_one_line(2, "part of the solution")
    (folder / "parts" / "linked.py").symlink_to(folder / "main.py")
    judged(folder).assert_one_line(2, "linked.py: is a link")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_was_saved_on_windows_says_the_same(tmp_path, encoding):
    folder = written(tmp_path / "own")
    plain = read_solution(folder)
    (folder / "solution.toml").write_text(MANIFEST.replace('"main.py"', "'.\\main.py'"), encoding, newline="\r\n")
    assert read_solution(folder).manifest == plain.manifest


def test_board_names_the_board_of_a_file_without_a_header_and_of_no_other(tmp_path):
    outcome, _ = judge(tmp_path, FILES["parts/product.py"], "--board", "muse_bf16_proj", "--case", "small 1")
    assert outcome.status == 0
    judge(tmp_path, PROJECTIONS.format("pass"), "--board", MOE)[0].assert_one_line(2, f"but --board is {MOE}")


@pytest.mark.parametrize(
    ("both", "changes", "is_same"),
    [
        ({}, {"main.py": FILES["main.py"] + "# more\n", "solution.toml": MANIFEST.replace("two", "three")}, True),
        ({}, {"parts/product.py": PROJECTIONS.format("out += 1")}, False),
        ({}, {"more.py": ""}, False),
        ({"tiles.json": "[1]"}, {"tiles.json": "[2]"}, False),
        ({"reads.py": "import main\nmain.__doc__"}, {"main.py": f"'2'\n{FILES['main.py']}"}, False),
    ],
)
def test_two_folders_are_one_program_only_if_every_file_is(tmp_path, both, changes, is_same):
    a, b = read_solution(written(tmp_path / "a", **both)), read_solution(written(tmp_path / "b", **both | changes))
    assert is_same_program(a, b) == is_same and a.sha256 != b.sha256
    assert program_digest(a) == program_digest(b) or not is_same


@pytest.mark.parametrize(
    ("name", "kind"), [("../out.py", tarfile.REGTYPE), ("/out.py", tarfile.REGTYPE), ("a.py", tarfile.SYMTYPE)]
)
def test_a_packed_folder_cannot_reach_outside_itself(name, kind):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        (member := tarfile.TarInfo(name)).type = kind
        tar.addfile(member)
    with pytest.raises(InputError, match=name):
        unpack(packed.getvalue(), "folder", Path("judged.tar.gz"))


def test_a_resumed_batch_judges_again_a_solution_whose_imported_file_has_changed(tmp_path, monkeypatch):
    neighbour = written(tmp_path / "batch" / "folder") / "parts" / "product.py"
    (tmp_path / "batch" / "file.py").write_text("# okc: problem=muse_bf16_proj\nfrom outside import kernel_fn, prepare")
    (tmp_path / "site").mkdir()
    (outside := tmp_path / "site" / "outside.py").write_text(PROJECTIONS.format("pass"))
    monkeypatch.setenv("PYTHONPATH", str(outside.parent), prepend=os.pathsep)
    assert judged(tmp_path / "batch").out.count("PASSED") == 2 and "2 of 2 have" in judged(tmp_path / "batch").err
    for failures, changed in enumerate((neighbour, outside), 1):
        changed.write_text(PROJECTIONS.format("pass").replace("return out", "return -out"))
        outcome = judged(tmp_path / "batch")
        assert "1 of 2 have" in outcome.err and outcome.out.count("FAILED") == failures
