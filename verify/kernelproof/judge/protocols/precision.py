"""Goes on timing a case while its speedup is imprecise, as it is on a GPU wherever the host's time counts most."""

import math
import time

from kernelproof.judge.worker.session import Session
from kernelproof.records.timings import Samples
from kernelproof.rules.protocols.protocol import Protocol

WANTED_HALF_WIDTH = 0.035  # of the 95% interval of a run's speedup
MOST_FURTHER_S = 45  # for all of a run's cases


class Precision:
    """Decides when one case has enough calls. The errors of a run's cases average out, so each may be wider."""

    def __init__(self, protocol: Protocol, cases: int) -> None:
        self.protocol, self.half_width = protocol, WANTED_HALF_WIDTH * math.sqrt(cases)
        self.further_s = MOST_FURTHER_S / cases
        self.deadline: float | None = None

    def further_repetitions(self, runs_ns: list[int], rival_runs_ns: list[int]) -> int:
        """It goes by the interval's width alone, and so favours neither side. A quick run is never prolonged."""
        batch, most = self.protocol.repetitions, self.protocol.most_repetitions
        self.deadline = self.deadline or time.monotonic() + self.further_s
        if not (batch and most and batch <= len(runs_ns) < most) or time.monotonic() > self.deadline:
            return 0
        low, high = self.protocol.score([Samples("", 1, rival_runs_ns, runs_ns, 0)], 0).sampled_interval
        return batch if math.sqrt(high / low) > 1 + self.half_width else 0


def precision_for(session: Session, protocol: Protocol) -> Precision | None:
    """A run on a CPU has none, so that it stays short on a laptop."""
    return Precision(protocol, len(session.job.scored)) if session.device.type == "cuda" else None
