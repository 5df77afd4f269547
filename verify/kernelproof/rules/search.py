"""How many full runs a program had had when one of them was published."""

import statistics

from kernelproof.records.result import Search
from kernelproof.records.run import Attempt, Run
from kernelproof.rules.disturbances import disturbances


def attempt_of(run: Run, ast_digest: str) -> Attempt:
    return Attempt(
        **run.model_dump(include={"problem", "submission_sha256", "seed", "finished_at"}),
        ast_digest=ast_digest,
        gpu=run.machine.gpu if run.machine else None,
        verdict=run.verdict,
        speedup=run.summary.speedup,
        is_disturbed=any(disturbances(run)),
    )


def search_of(run: Run, ast_digest: str, others: list[Attempt]) -> Search | None:
    """Counts the run, those that its own machine had made before it, and `others`. None if it kept no ledger."""
    if run.earlier_attempts is None:
        return None
    attempts = {(a.seed, a.finished_at): a for a in (*others, *run.earlier_attempts, attempt_of(run, ast_digest))}
    gpu = run.machine.gpu if run.machine else None
    attempts = {key: a for key, a in attempts.items() if a.gpu == gpu or not (a.gpu or a.speedup)}  # of its track
    speedups = [attempt.speedup for attempt in attempts.values() if attempt.speedup]
    return Search(
        runs=len(attempts),
        scored=len(speedups),
        disturbed=sum(attempt.is_disturbed for attempt in attempts.values() if attempt.speedup),
        least=min(speedups),
        median=statistics.median(speedups),
        most=max(speedups),
    )


def covers(recorded: Search | None, known: Search | None) -> bool:
    """The publisher's ledger may have had more runs than the run itself lists, but not fewer."""
    if recorded is None or known is None:
        return recorded is known
    is_wider = recorded.least <= known.least and recorded.most >= known.most
    further_scored, further_disturbed = recorded.scored - known.scored, recorded.disturbed - known.disturbed
    has_more = recorded.runs > known.runs and 0 <= further_disturbed <= further_scored
    return recorded == known or (has_more and is_wider)
