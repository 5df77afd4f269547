"""The digest of the installed kernel library."""

from kernelproof.records.files import content_digest, read_bytes
from kernelproof.solution.bundle import library_folder
from kernelproof.solution.equivalence import ast_digest


def library_digest() -> str:
    """Comments and layout do not count."""
    folder = library_folder()
    files = {path.relative_to(folder).as_posix(): ast_digest(read_bytes(path)) for path in folder.rglob("*.py")}
    return content_digest(files)
