"""The process that draws, checks and times: `python -m kernelproof.judge.worker.main CHANNEL_FD RUNNERS`.

Its job comes on stdin. It never imports a submission, which runs in a runner that it forks.
"""

import os
import pickle
import pkgutil
import sys

from kernelproof.judge.link.faults import cause_of
from kernelproof.judge.messages import Event, Finished, Job
from kernelproof.judge.runner.main import fork_spares, volunteer_to_die
from kernelproof.judge.worker.enclosure import enclose
from kernelproof.judge.worker.session import Session


def main(channel_fd: str, runners: str) -> None:
    volunteer_to_die()
    spares = fork_spares(int(runners))
    job: Job = pickle.load(sys.stdin.buffer)
    os.set_inheritable(int(channel_fd), False)
    with os.fdopen(int(channel_fd), "w", buffering=1) as channel:

        def send(event: Event) -> None:
            channel.write(f"{event.model_dump_json()}\n")

        try:
            if job.site:
                spares = enclose(job, job.site, spares, send)
            session = Session(job, send, spares)  # first, because it may switch Triton to its interpreter
            pkgutil.resolve_name(job.task)(session)
            send(Finished())
        except (Exception, SystemExit) as error:
            send(cause_of(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
