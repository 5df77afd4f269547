"""The search ledger: a line for every full run made by this user, so that publishing the luckiest one shows."""

import os
from pathlib import Path

from pydantic import ValidationError

from kernelproof.errors import InputError
from kernelproof.records.run import Attempt


def ledger_path() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get("KERNELPROOF_LEDGER") or state / "kernelproof" / "ledger.jsonl")


def attempts_at(problem: str, ast_digest: str) -> list[Attempt]:
    """Editing comments makes no new code."""
    path, attempts = ledger_path(), []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            attempts += [Attempt.model_validate_json(line.removeprefix(b"\xef\xbb\xbf"))] if line.strip() else []
        except ValidationError:
            raise InputError(f"{path}: line {number} is not an entry of the ledger; mend or remove it") from None
    return [attempt for attempt in attempts if (attempt.problem, attempt.ast_digest) == (problem, ast_digest)]


def require_readable() -> None:
    """Before a run, so that a damaged ledger does not cost the run's minutes."""
    attempts_at("", "")


def note(attempt: Attempt) -> list[Attempt]:
    """Gives the code's other attempts."""
    known = attempts_at(attempt.problem, attempt.ast_digest)
    if attempt not in known:
        ledger_path().parent.mkdir(parents=True, exist_ok=True)
        with ledger_path().open("a+b", buffering=0) as ledger:
            ledger.seek(max(0, ledger.tell() - 1))
            start = b"" if ledger.read(1) in (b"", b"\n") else b"\n"  # an editor may have dropped the last one
            ledger.write(start + attempt.model_dump_json().encode() + b"\n")  # at once, so that runs do not mix
    return [other for other in known if other != attempt]
