import json
import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from support.archives import REPOSITORY

AUDIT_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from kernelproof.cli import app
assert app.__file__.startswith(sys.argv.pop(1))
app.main()
"""


def test_the_wheel_audits_the_archive_inside_it(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "check_equivalence.py",
        "kernelproof",
        "muse_kernels",
    }
    finished = subprocess.run(
        [sys.executable, "-c", AUDIT_WITHOUT_TORCH, str(site), "verify", "--strict", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["verified"]
