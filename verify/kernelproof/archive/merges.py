"""What a git merge of two whole archives leaves to be mended.

Each side has added files and has written the checksums and the indexes for itself alone. Git keeps both sides' lines.
"""

from pathlib import Path

from kernelproof.archive import checksums
from kernelproof.archive.layout import CHECKSUMS, index_file


def after_merge(root: Path) -> dict[Path, bytes | None]:
    """Keeps the one of each file's checksums that it matches, and deletes the indexes so that they are worked out anew.

    No digest is taken from a file, so one that is neither side's still fails the audit.
    """
    found = checksums.on_disk(root)
    indexes = [name for name in found if root / name == index_file(root, Path(name).parent.name)]
    if not (indexes and (root / CHECKSUMS).exists()):
        return {}
    sides: dict[str, set[str]] = {}
    for _, name, digest in checksums.lines(root, past_conflicts=True):
        sides.setdefault(name, set()).add(digest)
    # An index that both sides changed may be a mixture of the two.
    outdated = [name for name in indexes if name in sides and (found[name] in sides[name] or len(sides[name]) > 1)]
    kept = {
        name: found[name] if found.get(name) in digests else min(digests)
        for name, digests in sides.items()
        if name not in outdated
    }
    return {root / CHECKSUMS: checksums.render(kept)} | dict.fromkeys(root / name for name in outdated)
