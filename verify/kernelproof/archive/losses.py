"""Whether an archive still holds the evidence that it had at an earlier commit.

An audit cannot tell, since an archive whose reruns were deleted with their checksums agrees with itself.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof.archive.audit import Audit
from kernelproof.archive.checksums import is_covered
from kernelproof.archive.commits import Commit
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import answer_to, disputed_by, index_file
from kernelproof.archive.links import Link
from kernelproof.errors import InputError
from kernelproof.records.files import content_digest, decoded, parse_json, read_json, read_text
from kernelproof.solution.packed import SUFFIXES, unpack


def _is_evidence(root: Path, name: str) -> bool:
    """An index follows from the other files, and the audit holds a shown solution to the judged bytes."""
    path = root / name
    if name.startswith("boards/"):
        return path.name == "RESULT.json" and "solution" not in path.relative_to(root).parts[2:]
    return is_covered(name) and path != index_file(root, path.parent.name)


def _holds_run(e: Evidence, digest: str) -> bool:
    earlier = e.entry.earlier_run(digest)
    return digest == e.published.digest or (earlier is not None and content_digest(read_json(earlier)) == digest)


def _is_kept_by(e: Evidence, commit: Commit, name: str) -> bool:
    """A file of this entry that `publish` may have moved, added to or written again."""
    entry, path, where = e.entry, commit.root / name, commit.where(name)
    is_earlier = path.parent == entry.run.with_name("earlier")
    if path == entry.result:  # the audit holds its figures to its run, but nothing there names the team
        return parse_json(commit.content(name), where).get("team") == e.result.team
    if path == entry.run or (is_earlier and path.suffix == ".json"):
        return _holds_run(e, content_digest(parse_json(commit.content(name), where)))
    for form, suffix in SUFFIXES.items():
        if path == entry.judged(form) or (is_earlier and name.endswith(suffix)):
            return e.solution_of(unpack(commit.content(name), form, where).sha256) is not None
    if path.is_file() and any(path in (answer_to(own), disputed_by(own)) for own in entry.records("reruns")):
        return read_text(path).startswith(decoded(commit.content(name), where).rstrip())
    return False


def _losses(commit: Commit, names: Sequence[str], evidence: Sequence[Evidence]) -> Iterator[str]:
    for name in names:
        if not (commit.is_unchanged(name) or any(_is_kept_by(e, commit, name) for e in evidence)):
            yield f"{name} was {'changed' if (commit.root / name).exists() else 'removed'} after {commit.id[:12]}"


def with_losses_since(found: Audit, root: Path, ref: str) -> Audit:
    """The audit with one more link."""
    if not (found.evidence or found.is_empty):
        raise InputError(f"{root}: has no runs, so --since does not apply")
    commit = Commit.read(root, ref)
    names = [name for name in commit.files if _is_evidence(root, name)]
    claim = f"no evidence was removed or changed after {commit.id[:12]}, which had {len(names)} files of it"
    link = Link.from_faults(None, "since", _losses(commit, names, found.evidence), claim)
    return dataclasses.replace(found, links=[*found.links, link])
