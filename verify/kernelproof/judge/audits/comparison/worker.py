"""Times two solutions in turns, each in a runner of its own."""

from kernelproof.errors import InputError
from kernelproof.judge.protocols.precision import precision_for
from kernelproof.judge.protocols.timer import control_data, time_case, timer_of
from kernelproof.judge.worker.correctness import require_no_traces
from kernelproof.judge.worker.session import Session

ROLES = "new", "old"


def time_both(session: Session) -> None:
    session.ready(None)
    job, timer = session.job, timer_of(session.job.protocol, session.device)
    solutions = [timer.contestant(session, own, role) for own, role in zip(job.entrants, ROLES, strict=True)]
    for case in job.scored:
        session.begin(case.name)
        seed = session.seed(case.name)
        data = control_data(session.problem, case, seed)
        sides = [timer.side(own, data) for own in solutions]
        timed = time_case(session.problem, case, seed, sides, timer, precision=precision_for(session, timer.protocol))
        if session.has_interpreted:
            raise InputError("a solution runs kernels in Triton's interpreter, whose time says nothing of theirs")
        for solution in solutions:
            require_no_traces(solution)
        session.send(timed)
