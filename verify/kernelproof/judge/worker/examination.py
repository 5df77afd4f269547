"""The worker's part of `judge`."""

import functools
import re

from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.messages import Interpreted, Tested, Timed
from kernelproof.judge.protocols.precision import precision_for
from kernelproof.judge.protocols.timer import Call, SideMaker, control_data, time_case, timer_of
from kernelproof.judge.runner.peak_memory import peak_bytes, peak_of_a_call
from kernelproof.judge.worker.correctness import require_no_traces, run_test
from kernelproof.judge.worker.doubts import doubts
from kernelproof.judge.worker.machine import fingerprint, synchronize
from kernelproof.judge.worker.noise import Remeasuring
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import NotInstalled, OtherVersion, Rival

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
    session.begin("building the baseline", "baseline")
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
    found = doubts(session.problem, job.scored or job.tests, job.seed, rival.call) if rival and job.site else []
    session.ready(rival.about if rival else None, notice, found)
    return session.blaming("baseline")(rival.call) if rival else None


def _check(session: Session, case: Case, contestant: Remote, baseline: Call | None) -> None:
    session.begin(case.name)
    test = run_test(session.problem, case, session.seed(case.name), contestant, baseline)
    require_no_traces(contestant)
    session.send(Tested(test=test))


class ScoredCases:
    """Times the submission beside the baseline. Make it before the submission is imported."""

    def __init__(self, session: Session, baseline: Call | None) -> None:
        self.session, self.timer = session, timer_of(session.job.protocol, session.device)
        self.baseline: SideMaker | None = None
        self.baseline_call = baseline
        self.alone_ns: dict[str, float] = {}
        if baseline:
            session.begin("timing the baseline alone", "baseline")
            self.baseline = self.timer.rival(session, "baseline", baseline)
            for case in session.job.scored:
                data = control_data(session.problem, case, session.seed(case.name))
                side = self.baseline(case, data)
                assert side
                self.alone_ns[case.name] = side.control_ns(data)

    def _measure(self, case: Case, contestant: Remote, seed: int) -> Timed:
        data = control_data(self.session.problem, case, self.session.seed(case.name))
        own, rival = self.timer.side(contestant, data), self.baseline and self.baseline(case, data)
        sides = [own, rival] if rival else [own]
        precision = precision_for(self.session, self.timer.protocol)
        timed = time_case(self.session.problem, case, seed, sides, self.timer, redraws=True, precision=precision)
        if rival and timed.is_scorable:
            timed.rival_alone_ns, timed.rival_beside_ns = self.alone_ns[case.name], rival.control_ns(data)
        return timed

    def _add_peak_memory(self, timed: Timed, case: Case, contestant: Remote) -> None:
        """From one more call of each side, which is not timed."""
        data = self.session.warm_up_data(case)
        reported = contestant.ask(peak_of_a_call, contestant.inputs_like(data).data)
        timed.peak_bytes = reported if type(reported) is int and 0 <= reported < 2**63 else None
        if self.baseline_call:
            call = functools.partial(self.baseline_call, Inputs(data).data)
            timed.rival_peak_bytes = peak_bytes(self.session.device, call)

    def time(self, contestant: Remote) -> bool:
        """Says whether the times count, which they do not once Triton's interpreter has run."""
        session = self.session
        session.begin_timing()
        remeasuring = Remeasuring(self.timer.protocol, fingerprint(session.device).track, session.processes)
        for case in session.job.scored:
            session.begin(case.name)
            timed = remeasuring.quietly(functools.partial(self._measure, case, contestant), session.seed(case.name))
            if session.has_interpreted:
                return False
            if session.job.site and timed.is_scorable:
                self._add_peak_memory(timed, case, contestant)
            require_no_traces(contestant)
            session.send(timed)
        return True


def judge_cases(session: Session) -> None:
    job, baseline = session.job, _baseline(session)
    scored = ScoredCases(session, baseline) if job.scored else None
    entrant = job.entrants[0]
    contestant = scored.timer.contestant(session, entrant) if scored else session.prepared(entrant, None)
    for case in job.tests:
        _check(session, case, contestant, baseline)
    for case in [*job.hidden, *job.probes]:
        _check(session, case, contestant, None)  # other shapes would have the baseline compile for minutes
    if scored and (session.has_interpreted or not scored.time(contestant)):
        session.send(Interpreted())
        for case in [] if job.tests else job.scored:  # or a quick run would have checked nothing
            _check(session, case, contestant, None)


def time_peer(session: Session) -> None:
    session.begin("building the peer", "baseline")
    if (peer := session.problem.peer()) is None:
        return
    session.ready(peer.about)
    timer = timer_of(session.job.protocol, session.device)
    make_side = timer.rival(session, "peer", peer.call)
    for case in session.job.scored:
        session.begin(f"the peer's {case.name}", "baseline")
        seed = session.seed(case.name)
        if side := make_side(case, control_data(session.problem, case, seed)):
            session.send(time_case(session.problem, case, seed, [side], timer))
