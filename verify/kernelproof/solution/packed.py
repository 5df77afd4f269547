"""A judged solution as records keep it: a file gzipped, and a folder as a gzipped tar."""

import base64
import gzip
import io
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from kernelproof.errors import InputError
from kernelproof.records.run import Form
from kernelproof.solution.sources import LONE_FILE, MOST_BYTES, Solution, solution_of_file, solution_of_folder

SUFFIXES: dict[Form, str] = {"file": ".py.gz", "folder": ".tar.gz"}
MOST_TAR_BYTES = 2 * MOST_BYTES["folder"]  # with its headers and padding


def _as_tar(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _from_tar(content: bytes, path: Path) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
        for member in tar:
            is_plain = member.type == tarfile.REGTYPE and not member.issparse() and member.name not in files
            if not (file := is_plain and tar.extractfile(member)):
                raise InputError(f"{path}: {member.name} is no plain file, or appears twice")
            files[member.name] = file.read()
    return files


def pack(solution: Solution) -> bytes:
    return gzip.compress(_as_tar(solution.files) if solution.manifest else solution.files[LONE_FILE], mtime=0)


def unpack(packed: bytes, form: Form, path: Path) -> Solution:
    limit = MOST_TAR_BYTES if form == "folder" else MOST_BYTES[form]
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the judged file is not valid gzip: {error}") from None
    if len(content) > limit:
        raise InputError(f"{path}: the judged file unpacks to more than {limit:,} bytes")
    try:
        return solution_of_file(path, content) if form == "file" else solution_of_folder(path, _from_tar(content, path))
    except tarfile.TarError as error:
        raise InputError(f"{path}: the judged folder is not a valid tar: {error}") from None


def embed(solution: Solution) -> str:
    return base64.b64encode(pack(solution)).decode()


def extract(embedded: str, form: Form, path: Path) -> Solution:
    try:
        return unpack(base64.b64decode(embedded), form, path)
    except ValueError:
        raise InputError(f"{path}: `judged` is not base64") from None
