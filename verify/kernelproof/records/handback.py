"""The one file in which a verifier hands reruns back to an archive's owner."""

from typing import Annotated, Any

from pydantic import Field

from kernelproof.records.base import Document, Record


class Attestation(Record):
    statement: str  # the exact text that was signed
    signature: str


class SignedRerun(Record):
    run: dict[str, Any]  # as `judge` wrote it, with its board but without the solution
    attestations: list[Attestation]  # one for each entry that it is a rerun of


class Handback(Document):
    reruns: Annotated[list[SignedRerun], Field(min_length=1)]
    signature: str  # of the digest of all the rest, so that no rerun can be taken out on the way
