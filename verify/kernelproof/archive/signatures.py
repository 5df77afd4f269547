"""SSH signatures, made and checked by OpenSSH's `ssh-keygen` as git does for commits."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, read_text

NAMESPACE = ("-n", "kernelproof")
SIGNER_LINE = re.compile(r"(?!(ssh|ecdsa|sk)-\S+\s+AAAA)\S.*\s(ssh|ecdsa|sk)-\S+\s+AAAA\S+(\s.*)?")


def _ssh_keygen(action: str, *options: str | Path, message: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    if not (program := shutil.which("ssh-keygen")):
        raise InputError("signatures need ssh-keygen from OpenSSH 8.2 or later, and it is not on PATH")
    return subprocess.run([program, "-Y", action, *options], input=message, capture_output=True)


def sign(message: bytes, key: Path) -> bytes:
    read_bytes(key)  # names a missing or unreadable file more clearly than ssh-keygen does
    signed = _ssh_keygen("sign", "-f", key.absolute(), *NAMESPACE, message=message)
    if signed.returncode:
        cause = signed.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"]
        raise InputError(f"{key}: ssh-keygen cannot sign with it: {cause[-1]}")
    return signed.stdout


def _as_written(signature: str) -> bytes:
    return "".join(f"{line.strip()}\n" for line in signature.strip().splitlines()).encode()


def key_of(message: bytes, signature: str) -> str | None:
    """The fingerprint of the key that made the signature, or None if it is not valid for these bytes."""
    with tempfile.TemporaryDirectory(prefix="kernelproof-") as name:
        (signed := Path(name) / "signature").write_bytes(_as_written(signature))
        checked = _ssh_keygen("check-novalidate", "-s", signed, *NAMESPACE, message=message)
    return None if checked.returncode else checked.stdout.decode(errors="replace").strip().rpartition(" ")[2]


@dataclass(frozen=True)
class Signers:
    """The reader's own `allowed_signers` list."""

    text: str

    @classmethod
    def read(cls, path: Path, archive: Path) -> "Signers":
        # `Path.resolve` raises RuntimeError for a link that loops, where reading it names the cause.
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(archive)):
            raise InputError(f"{path}: is inside the archive, where it proves nothing; keep your own list elsewhere")
        lines = [line.strip() for line in read_text(path).splitlines()]
        for number, line in enumerate(lines, 1):
            if line and not line.startswith("#") and not SIGNER_LINE.fullmatch(line):
                raise InputError(f'{path}: line {number} is not "principal key-type key"')
        return cls("\n".join(lines) + "\n")

    def who_signed(self, message: bytes, signature: str) -> list[str] | None:
        """The principals that the list gives for the signer's key, or None if the signature is not valid at all."""
        if key_of(message, signature) is None:
            return None
        with tempfile.TemporaryDirectory(prefix="kernelproof-") as name:
            allowed, signed = Path(name) / "allowed_signers", Path(name) / "signature"
            allowed.write_bytes(self.text.encode())
            signed.write_bytes(_as_written(signature))
            files = "-f", allowed, "-s", signed
            candidates = _ssh_keygen("find-principals", *files).stdout.decode(errors="replace").splitlines()
            return [
                principal
                for principal in filter(None, candidates)
                if not _ssh_keygen("verify", *files, "-I", principal, *NAMESPACE, message=message).returncode
            ]
