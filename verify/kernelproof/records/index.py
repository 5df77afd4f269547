"""`index.json`: what every write works out about a board's files, so that no audit has to."""

from kernelproof.records.base import FORMAT_VERSION, Document, Sha256


class Index(Document):
    programs: dict[Sha256, Sha256]  # by the SHA-256 of judged bytes, their `ast_digest`
    history: list[str]  # the files that can no longer change a status, relative to the index


EMPTY_INDEX = Index(format_version=FORMAT_VERSION, programs={}, history=[])
