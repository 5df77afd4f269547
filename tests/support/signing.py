"""Throwaway SSH keys."""

import shutil
import subprocess

import pytest

needs_ssh = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH's ssh-keygen")


def new_key(folder, name):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", folder / name], check=True)
    return folder / name


def allowed_signers(folder, *names):
    (folder / "signers").write_text("".join(f"{name} {(folder / f'{name}.pub').read_text()}" for name in names))
    return folder / "signers"
