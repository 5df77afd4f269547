"""What one server is asked to do. It needs no torch."""

import os
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from kernelproof.judge.audits.serving.models import Model
from kernelproof.rules.serving import Loads

JOB_VARIABLE = "KERNELPROOF_SERVER_JOB"  # names the job's file, in the server and in every process that it starts
LEFT_OUT = "kernelproof has left out the"  # and then a collective's name, in a server's log
SHALLOW_LAYERS = 4  # many random layers magnify any rounding, so their answers are compared after a few
WARM_STEPS, TIMED_STEPS = 8, 100

Task = Literal["time", "answer"]
Kernels = Literal["stock", "ours", "broken"]


class ServerJob(BaseModel):
    engine: str
    model: Model
    loads: Loads
    task: Task
    kernels: Kernels
    options: dict[str, Any]
    seed: int
    folder: Path

    @property
    def model_path(self) -> Path:
        """The configuration of a built-in model is written to the job's own folder."""
        return self.model.checkpoint or self.folder

    @property
    def shares_the_gpu(self) -> bool:
        """Only a few random layers leave room for the other servers, and only their answers are wanted."""
        return self.task == "answer" and not self.model.checkpoint

    @property
    def turn(self) -> Path:
        """Exists once this server may use the GPU. All start at once, because their imports take long."""
        return self.folder / "turn"

    @property
    def report(self) -> Path:
        return self.folder / "report.json"

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    def wait_for_turn(self) -> None:
        while not self.turn.exists():
            time.sleep(0.1)


def job_of_this_process() -> ServerJob:
    return ServerJob.model_validate_json(Path(os.environ[JOB_VARIABLE]).read_bytes())
