"""The worker's part of `judge`."""

import re
import sys

from kernelproof.boards.problem import NotInstalled, OtherVersion, Rival
from kernelproof.judge.messages import Stage, Tested
from kernelproof.judge.protocols.timer import Call, Timer, control_data
from kernelproof.judge.worker.machine import synchronize
from kernelproof.judge.worker.session import Session
from kernelproof.judge.worker.testing import run_test

NAMES_A_DEVICE = re.compile(r"cuda|gpu|cpu|nvidia|device|driver", re.IGNORECASE)


def _may_need_a_gpu(error: Exception) -> bool:
    is_of_the_kind = isinstance(error, ImportError | NotImplementedError | AssertionError)
    return is_of_the_kind or bool(NAMES_A_DEVICE.search(str(error)))


def _built(session: Session) -> Rival:
    """Runs every case once, so that the baseline's builds fall outside the submission's time."""
    rival = session.problem.baseline()
    for case in [*session.job.tests, *session.job.scored]:
        rival.call(session.warm_up_data(case))
    synchronize(session.device)
    return rival


def _baseline(session: Session) -> Call | None:
    session.send(Stage(name="building the baseline", party="baseline"))
    job, rival, notice = session.job, None, None
    try:
        rival = _built(session)
    except NotInstalled as missing:
        if job.needs_baseline and not isinstance(missing, OtherVersion):
            raise
        notice = None if job.mode == "cpu" else f"No speedup can be given: {missing}."
    except Exception as error:
        if job.mode != "cpu" or not _may_need_a_gpu(error):
            raise
        notice = f"The baseline was not checked, because it does not run on a CPU: {error!r}."
    session.ready(rival.about if rival else None, notice)
    return rival.call if rival else None


def _time_alone(session: Session, baseline: Call, timer: Timer) -> dict[str, float]:
    """Before the submission has been imported."""
    session.send(Stage(name="timing the baseline alone", party="baseline"))
    draws = ((case.name, control_data(session.problem, case, session.seed(case.name))) for case in session.job.scored)
    return {name: timer.control_ns(baseline, data) for name, data in draws}


def judge_cases(session: Session) -> None:
    job, problem, send, baseline = session.job, session.problem, session.send, _baseline(session)
    sys.stdin.read()  # until the parent says to go ahead
    timer = session.timer() if job.scored else None
    alone_ns = _time_alone(session, baseline, timer) if baseline and timer else {}
    contestant = session.prepared()
    for case in [*job.tests, *job.hidden, *job.probes]:
        send(Stage(name=case.name, party="submission"))
        rival = baseline if case in job.tests else None  # other shapes would have it compile for minutes
        test = run_test(problem, case, session.seed(case.name), contestant, rival)
        contestant.require_no_traces()
        send(Tested(test=test))
    for case in job.scored:
        assert timer
        send(Stage(name=case.name, party="submission"))
        timed = timer.time_submission(problem, case, session.seed(case.name), contestant, baseline)
        contestant.require_no_traces()
        send(timed.model_copy(update={"rival_alone_ns": alone_ns.get(case.name)}))


def time_peer(session: Session) -> None:
    session.send(Stage(name="building the peer", party="baseline"))
    if (peer := session.problem.peer()) is None:
        return
    session.ready(peer.about)
    timer = session.timer()
    for case in session.job.scored:
        session.send(Stage(name=f"the peer's {case.name}", party="baseline"))
        if peer.call(session.warm_up_data(case)) is not None:
            session.send(timer.time_peer(session.problem, case, session.seed(case.name), peer.call))
