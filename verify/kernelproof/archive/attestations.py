"""Who vouches for a run: an in-toto statement about it, and an SSH signature of that statement."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry, signature_of
from kernelproof.archive.links import Link
from kernelproof.archive.signatures import Signers
from kernelproof.records.files import read_bytes, read_json, read_text, sha256, to_json
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:kernelproof:run:v1"
MACHINE_FIELDS = ("gpu", "gpu_uuid", "driver", "cuda", "torch", "triton", "python", "platform")


def statement(entry: Entry, stored: Stored[Run]) -> dict[str, Any]:
    """Signed statements are compared with this, so any change to it needs a new PREDICATE_TYPE."""
    run = stored.record
    judged = entry.run.with_name("judged.py" if run.judged_form == "file" else "judged")
    path = entry.run if stored.path in entry.records("earlier") else stored.path  # where it was signed
    return {
        "_type": STATEMENT_TYPE,
        "subject": [
            {"name": judged.relative_to(entry.root).as_posix(), "digest": {"sha256": run.submission_sha256}},
            # The bytes that `publish` wrote, even if an editor has saved the file in another encoding since.
            {"name": path.relative_to(entry.root).as_posix(), "digest": {"sha256": sha256(to_json(stored.document))}},
        ],
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "board": run.problem,
            "verdict": "PASSED" if run.summary.passed else "FAILED",
            "speedup": run.summary.speedup,
            "speedup_ci95": list(run.summary.speedup_ci or ()),
            "machine": {field: getattr(run.machine, field, None) for field in MACHINE_FIELDS},
            "judge_digest": run.judge_digest,
        },
    }


def attestation_files(entry: Entry, run_digest: str, message: bytes, signature: bytes) -> dict[Path, bytes]:
    """The statement, and then its signature."""
    target = entry.attestation(run_digest, sha256(signature))
    return {target: message, signature_of(target): signature}


@dataclass(frozen=True)
class Vouching:
    link: Link
    principals: dict[Path, list[list[str]]]  # a run's file -> for each trusted signature, its key's principals


def check_attestations(e: Evidence, signers: Signers) -> Vouching:
    entry = e.entry
    principals: dict[Path, list[list[str]]] = {}
    statements = {stored.path: statement(entry, stored) for stored in e.runs}
    faults, strangers = [], 0
    for path in entry.records("attestations"):
        if not signature_of(path).is_file():
            faults.append(f"{path}: has no signature beside it")
            continue
        claimed = read_json(path)
        about = next((run for run, expected in statements.items() if expected == claimed), None)
        signed_by = signers.who_signed(read_bytes(path), read_text(signature_of(path)))
        if signed_by is None:
            faults.append(f"{path}: its signature is not valid for these exact bytes")
        elif about is None:
            faults.append(f"{path}: its subjects or its figures match no run of this board")
        elif signed_by:
            principals.setdefault(about, []).append(signed_by)
        else:
            strangers += 1
    unknown = f"; {strangers} by keys that are not on the list" if strangers else ""
    if not principals and not faults:
        return Vouching(Link(entry.board, "signatures", "no evidence", f"none by a listed signer{unknown}"), {})
    vouched = [
        f"{', '.join(sorted({name for names in keys for name in names}))} signed {path.name}"
        for path, keys in principals.items()
    ]
    return Vouching(Link.from_faults(entry.board, "signatures", faults, "; ".join(vouched) + unknown), principals)
