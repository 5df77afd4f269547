"""Whether this machine's timing can be trusted: the same code must tie with itself, and a slower copy must lose."""

from dataclasses import dataclass

from kernelproof.errors import InputError
from kernelproof.judge.host.conditions import monitoring
from kernelproof.judge.host.job import prepared_job
from kernelproof.judge.host.process import start_worker
from kernelproof.judge.host.submission import read_submission
from kernelproof.judge.host.supervision import events_of
from kernelproof.judge.messages import Costs, Ready, Twins, fresh_seed
from kernelproof.judge.plan import Options, Plan
from kernelproof.plugin.board import Board
from kernelproof.plugin.description import starter_of
from kernelproof.records.base import Conditions, Machine
from kernelproof.records.timings import Samples
from kernelproof.rules.disturbances import gpu_disturbances
from kernelproof.rules.protocols.graph import GRAPH, score
from kernelproof.rules.protocols.protocol import Score

TASK = "kernelproof.judge.audits.calibration.worker:time_all_twins"
SAME_WITHIN = 0.01


@dataclass(frozen=True)
class Calibration:
    board: str
    machine: Machine
    conditions: Conditions | None
    costs: Costs
    same: Score  # A/A
    slowed: Score

    @property
    def is_slowdown_detected(self) -> bool:
        return self.slowed.interval[1] < 1

    @property
    def faults(self) -> list[str]:
        found = list(gpu_disturbances(self.conditions))
        if abs(self.same.speedup - 1) > SAME_WITHIN:
            found.append(f"A/A is more than {SAME_WITHIN:.0%} from 1")
        if not self.is_slowdown_detected:
            found.append("the slowdown was not detected")
        return found


def scores_of(board: Board, timed: list[Twins]) -> tuple[Score, Score]:
    """Of the twin and of the slowed twin, by the board's own rule."""
    same, slowed = (
        [
            Samples(str(case.load), case.weight, twins.baseline_ns, getattr(twins, side), twins.overhead.overhead_ns)
            for case, twins in zip(board.scored, timed, strict=True)
        ]
        for side in ("twin_ns", "slowed_ns")
    )
    return score(same, bootstrap_seed=0), score(slowed, bootstrap_seed=0)


def calibrate(board: Board, seed: int | None) -> Calibration:
    if board.protocol != GRAPH.name:
        raise InputError(f"calibration times graph replays, and {board.name} names the {board.protocol} protocol")
    starter, events = read_submission(starter_of(board), board.name), []  # only its name is used, in messages
    with (
        prepared_job(board, [], Plan("quick", scored=list(board.scored)), fresh_seed(seed), Options()) as job,
        start_worker(job.model_copy(update={"task": TASK})) as worker,
        monitoring() as monitor,
    ):
        for event in events_of(worker, starter, board.time_limit_s):
            events.append(event)
            if isinstance(event, Ready):
                machine = event.machine
            elif isinstance(event, Costs):
                costs = event
                monitor.start(machine.gpu_uuid)
    scores = scores_of(board, [event for event in events if isinstance(event, Twins)])
    return Calibration(board.name, machine, monitor.conditions, costs, *scores)
