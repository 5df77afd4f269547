"""Makes a worker's job, with the scratch space that its runners get."""

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import check_equivalence
from kernelproof import PACKAGE
from kernelproof.archive import ledger
from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS
from kernelproof.archive.outputs import require_space
from kernelproof.errors import InputError
from kernelproof.judge.guards.witness import is_within
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.messages import Entrant, Job, Site
from kernelproof.judge.plan import Options, Plan
from kernelproof.judge.sandbox.policy import chosen_confinement, kept_cache
from kernelproof.plugin.board import Board
from kernelproof.records.origin import Origin
from kernelproof.solution.sources import imported_modules

SCRATCH_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}  # the layer's Triton kernels take 113 MiB


def _private_paths(board: Board, board_folder: Path | None, archive: Path) -> list[Path]:
    private = [PACKAGE, ledger.ledger_path()]
    private += filter(None, [board_folder, board.starter and board.starter.resolve().parent])
    if (archive / CHECKSUMS).exists():
        private += [archive / name for name in (CHECKSUMS, *COVERED_FOLDERS)]
    return [path.absolute() for path in private]


def _entrant(submission: Submission, options: Options, scratch: Path, board_folder: Path | None) -> Entrant:
    board, solution, folder = submission.board, submission.solution, scratch / "solution"
    for name, content in solution.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (cache := kept_cache() or scratch / "cache").mkdir(parents=True, exist_ok=True)
    imports = sorted({name for tree in solution.trees().values() for name in imported_modules(tree)})
    return Entrant(
        folder=folder,
        files=list(solution.files),
        entry=solution.entry,
        import_paths=solution.import_paths(Path()),
        imported_modules=imports,
        uses_triton=any(b"triton" in source for source in solution.modules.values()),
        uses_sglang=board.uses_sglang and any(is_within(name, board.shared_modules) for name in imports),
        private_modules=(board.package, *board.private_modules),
        kernel=board.kernel,
        entry_points=board.entry_points,
        calling=board.calling,
        shared_modules=board.shared_modules,
        private_paths=_private_paths(board, board_folder, options.archive),
        board_folder=board_folder,
        confinement=chosen_confinement(options.sandbox),
        scratch=scratch,
        cache=cache,
    )


def _site(origin: Origin, folder: Path, entrants: Sequence[Entrant], options: Options) -> Site:
    """Its caches are never the kept ones, through which a submission could change the baseline."""
    origin.unpack(folder)
    (scratch := folder.with_name("board_scratch")).mkdir()
    packages = {name for entrant in entrants for name in entrant.imported_packages}
    for name, source in origin.contents().items():
        if name.endswith(".py"):
            modules = imported_modules(check_equivalence.parse(source, name))
            packages |= {module.partition(".")[0] for module in modules}
    confinement = chosen_confinement(options.sandbox)
    return Site(origin=origin, folder=folder, scratch=scratch, imported_packages=packages, confinement=confinement)


@contextlib.contextmanager
def prepared_job(
    board: Board, submissions: Sequence[Submission], cases: Plan, seed: int, options: Options
) -> Iterator[Job]:
    """The scratch space, with its compile caches, is deleted on leaving, so no run leaves anything for a later one."""
    if importlib.util.find_spec("torch") is None:
        raise InputError('judging needs torch and Triton: run `pip install ".[kernels]"` in the kernelproof checkout')
    require_space(
        Path(tempfile.gettempdir()), SCRATCH_BYTES["cpu" if cases.on_cpu else "cuda"], "TMPDIR can name another"
    )
    with tempfile.TemporaryDirectory(prefix="kernelproof-", ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve()
        folder = root / "board" if board.origin else None
        entrants = [_entrant(submission, options, root / str(n), folder) for n, submission in enumerate(submissions)]
        is_worker_confined = board.origin is not None and options.sandbox
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        yield Job(
            **vars(cases),
            board=board.name,
            problem=board.problem,
            protocol=board.protocol,
            compute_capability=board.compute_capability,
            entrants=entrants,
            site=_site(board.origin, folder, entrants, options) if board.origin and folder else None,
            environment={} if is_worker_confined else environment,
            needs_baseline=options.needs_baseline,
            gpu=options.gpu,
            seed=seed,
            weights_seed=seed,
            time_limit_s=min(options.time_limit_s or board.time_limit_s, board.time_limit_s),
        )
