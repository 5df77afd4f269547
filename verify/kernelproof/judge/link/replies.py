"""What a runner answers. It may be lying, so a reply is validated JSON, where a request is a pickle."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, TypeAdapter

from kernelproof.judge.messages import Missing, Raised, Unusable

LONGEST_REPLY_BYTES = 16 << 20


class Loaded(BaseModel):
    """What the submission has loaded since the last reply."""

    files: list[str] = []
    shared_modules: list[str] = []  # of the baseline's libraries
    has_interpreted: bool = False  # it has launched a kernel in Triton's interpreter, now or earlier


class Done(BaseModel):
    event: Literal["done"] = "done"
    value: JsonValue = None
    loaded: Loaded = Loaded()


class NeedsRoom(BaseModel):
    """An output does not fit in the outbox. The worker answers with a larger one."""

    event: Literal["needs room"] = "needs room"
    device_type: Literal["cpu", "cuda"]
    size: Annotated[int, Field(gt=0)]


class Stopped(BaseModel):
    """The request has ended in one of these."""

    event: Literal["stopped"] = "stopped"
    cause: Annotated[Raised | Unusable | Missing, Field(discriminator="event")]
    loaded: Loaded = Loaded()


Reply = Done | NeedsRoom | Stopped
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="event")])
