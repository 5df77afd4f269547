import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from support.archives import MOE, REPOSITORY, last_rerun
from support.signing import allowed_signers, needs_ssh, new_key

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from kernelproof.cli import app
assert app.__file__.startswith(sys.argv.pop(1))
app.main()
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs the command from the unpacked wheel, in a folder that is no archive."""
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(folder), versions=["standard"])
    site = folder / "site"
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "check_equivalence.py",
        "kernelproof",
        "muse_kernels",
    }

    def run(*arguments):
        finished = subprocess.run(
            [sys.executable, "-c", WITHOUT_TORCH, site, *arguments, "--json"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout)

    return run


def test_the_wheel_audits_the_archive_inside_it(installed):
    assert installed("verify", "--strict")["verified"]


def test_the_wheel_writes_the_page(installed, tmp_path):
    installed("report", "--out", tmp_path / "page.html", "--svg", tmp_path / "chart.svg")
    assert "decode 16 full" in (tmp_path / "page.html").read_text() and (tmp_path / "chart.svg").exists()


@needs_ssh
def test_the_wheel_signs_and_checks_signatures(installed, archive, tmp_path):
    installed("attest", last_rerun(archive), "--archive", archive, "--key", new_key(tmp_path, "visitor"))
    boards = installed("verify", archive, "--signers", allowed_signers(tmp_path, "visitor"))["boards"]
    assert [board["name"] for board in boards if board["status"] == "replicated"] == [MOE]


@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="needs the git repository")
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_pip_installs_it_elsewhere_and_then_it_audits_and_imports(source, tmp_path):
    """Into a new environment, which has only this one's third-party packages. The git URL gives the last commit."""
    venv.create(tmp_path / "env")
    (site,), python = tmp_path.glob("env/lib/*/site-packages"), tmp_path / "env" / "bin" / "python"
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    (site / "others.pth").write_text(sysconfig.get_path("purelib"))

    def run(*command):
        finished = subprocess.run(
            command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    run(python, "-m", "pip", "install", *options, wheel if source == "wheel" else f"git+{REPOSITORY.as_uri()}")
    assert "CONSISTENT" in run(python.with_name("kernelproof"), "verify", "--strict")
    imports = (
        "import muse_kernels as m, kernelproof.judge.audits.redteam as r;"
        " m.DecoderLayer; print(m.__file__, len(r.tricks()))"
    )
    where, tricks = run(python, "-c", imports).split()
    assert where.startswith(str(site)) and int(tricks) > 24
    run(python.with_name("kernelproof"), "new-board", "elsewhere")
    run(python.with_name("kernelproof"), "export-harbor", MOE, "--out", "task")
    assert not list(tmp_path.glob("task/**/published")) and not list(tmp_path.glob("task/**/redteam"))
