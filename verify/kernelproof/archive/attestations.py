"""Who vouches for a run: an in-toto statement about it, and an SSH signature of that statement."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kernelproof.archive.layout import Entry, signature_of
from kernelproof.archive.links import Link
from kernelproof.archive.signatures import Signers
from kernelproof.records.files import content_digest, read_bytes, read_json, read_text, sha256, to_json, validate
from kernelproof.records.run import Run

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:kernelproof:run:v1"
MACHINE_FIELDS = ("gpu", "gpu_uuid", "driver", "cuda", "torch", "triton", "python", "platform")


class StoredRun(NamedTuple):
    path: Path
    document: dict[str, Any]
    run: Run

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        return cls(path, document := read_json(path), validate(Run, document, path))

    @property
    def digest(self) -> str:
        return content_digest(self.document)


def statement(entry: Entry, stored: StoredRun) -> dict[str, Any]:
    """Signed statements are compared with this, so any change to it needs a new PREDICATE_TYPE."""
    run = stored.run
    return {
        "_type": STATEMENT_TYPE,
        "subject": [
            {"name": f"results/{entry.board}/judged.py", "digest": {"sha256": run.submission_sha256}},
            # The bytes that `publish` wrote, even if an editor has saved the file in another encoding since.
            {
                "name": stored.path.relative_to(entry.root).as_posix(),
                "digest": {"sha256": sha256(to_json(stored.document))},
            },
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


@dataclass(frozen=True)
class Vouching:
    link: Link
    principals: dict[Path, list[list[str]]]  # a run's file -> for each trusted signature, its key's principals


def check_attestations(entry: Entry, runs: list[StoredRun], signers: Signers) -> Vouching:
    principals: dict[Path, list[list[str]]] = {}
    statements = {stored.path: statement(entry, stored) for stored in runs}
    faults, strangers = [], 0
    for path in entry.attestations:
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
