"""Handing reruns back: a verifier signs them into one file, and the archive's owner stores that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelproof.archive.attestations import attestation_files, statement
from kernelproof.archive.evidence import Evidence, of_known_protocol, read_run
from kernelproof.archive.links import first_of
from kernelproof.archive.outputs import write_file
from kernelproof.archive.pages import Archive
from kernelproof.archive.publication import arrival, reproduction_of, rerun_files, rerun_places
from kernelproof.archive.signatures import Signers, key_of, sign
from kernelproof.archive.update import Changes, changing
from kernelproof.errors import InputError, Refusal
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.files import (
    MAX_FILE_BYTES,
    content_digest,
    read_json,
    require_within_limits,
    to_json,
    validate,
)
from kernelproof.records.handback import Attestation, Handback, SignedRerun
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.rules.reruns import Reproduction


def is_handback(document: dict[str, Any]) -> bool:
    return {"reruns", "signature"} <= document.keys()


def _signed_part(document: dict[str, Any]) -> bytes:
    return content_digest({key: value for key, value in document.items() if key != "signature"}).encode()


def signed_rerun(path: Path, root: Path, evidence: Sequence[Evidence], key: Path) -> SignedRerun:
    """Refuses a run that the owner could not store."""
    run = read_run(path)
    places = rerun_places(arrival(run, root, is_rerun=True), path, evidence)
    messages = [to_json(statement(e.entry, stored)) for e, stored in places.items()]
    return SignedRerun(
        run={name: value for name, value in run.document.items() if name != "judged"},
        attestations=[Attestation(statement=own.decode(), signature=sign(own, key).decode()) for own in messages],
    )


def write_handback(reruns: Sequence[SignedRerun], key: Path, folder: Path) -> Path:
    """The file is named after its content, so that two verifiers' never take each other's place."""
    document = {"format_version": FORMAT_VERSION, "reruns": [own.model_dump(mode="json") for own in reruns]}
    document["signature"] = sign(_signed_part(document), key).decode()
    path, content = folder / f"handback-{content_digest(document)[:16]}.json", to_json(document)
    try:
        require_within_limits(document, path)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
    except InputError as error:
        raise InputError(f"{error}; sign fewer runs at a time with `kernelproof attest --out`") from None
    write_file(path, content)
    return path


@dataclass
class Receipt:
    key: str  # its fingerprint
    signers: list[str]  # what the owner's list calls it
    stored: list[tuple[str, Reproduction]] = field(default_factory=list)  # each after its entry's label
    refused: list[str] = field(default_factory=list)


def _files_of(
    rerun: SignedRerun, where: Path, root: Path, evidence: Sequence[Evidence], key: str
) -> tuple[Changes, list[tuple[str, Reproduction]]]:
    run = of_known_protocol(Stored(where, rerun.run, validate(Run, rerun.run, where)))
    new = arrival(run, root, is_rerun=True)
    places = rerun_places(new, where, evidence)
    signatures = {own.statement.encode(): own.signature for own in rerun.attestations}
    attested: Changes = {}
    for e, stored in places.items():
        if signature := signatures.get(message := to_json(statement(e.entry, stored))):
            if key_of(message, signature) != key:
                raise Refusal(f"{where}: its statement is not signed with the file's key")
            attested |= attestation_files(e.entry, new.digest, message, signature.encode())
    if not attested:
        raise Refusal(f"{where}: has no signed statement about that run and an entry of this archive")
    return rerun_files(new, places) | attested, [reproduction_of(e, new.run) for e in places]


def store_handback(path: Path, archive: Archive, signers_file: Path | None) -> Receipt:
    """Stores every rerun that can be, whatever it shows. One that has gone stale does not cost the others."""
    handback = validate(Handback, document := read_json(path), path)
    if (key := key_of(message := _signed_part(document), handback.signature)) is None:
        raise Refusal(f"{path}: its signature is not valid: it was changed after it was signed")
    receipt = Receipt(key, [])
    if signers_file:
        receipt.signers = Signers.read(signers_file, archive.root).who_signed(message, handback.signature) or []
        if not receipt.signers:
            raise Refusal(f"{path}: is signed with the key {key}, which is not in {signers_file}")
    with changing(archive) as (evidence, changes):
        for number, rerun in enumerate(handback.reruns, 1):
            try:
                files, stored = _files_of(rerun, Path(f"{path}: rerun {number}"), archive.root, evidence, key)
            except Refusal as refusal:
                receipt.refused.append(str(refusal))
            else:
                changes |= files
                receipt.stored += stored
        if not changes:
            raise Refusal(first_of(receipt.refused))
    return receipt
