"""The worker's part: it carries each graph from the submission's runner to a replayer, and has it timed there."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from pydantic import ValidationError

from kernelproof.judge.graphs import export, rebuild
from kernelproof.judge.graphs.description import Description, Span
from kernelproof.judge.graphs.rebuild import Piece
from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.messages import Entrant
from kernelproof.judge.worker.remote import Remote, malformed
from kernelproof.judge.worker.session import Session

BATCH_BYTES = 256 << 20


def batches(contents: Sequence[Span], most_bytes: int) -> Iterator[list[Piece]]:
    """Cuts them into pieces, of which each batch has at most that many bytes."""
    batch, room = list[Piece](), most_bytes
    for number, content in enumerate(contents):
        offset = 0
        while offset < content.size:
            size = min(content.size - offset, room)
            batch.append(Piece(number, offset, size))
            offset, room = offset + size, room - size
            if not room:
                yield batch
                batch, room = [], most_bytes
    if batch:
        yield batch


def _bytes_from(contestant: Remote, request: Callable[..., Any], *arguments: Any) -> bytes:
    content = contestant.output(contestant.ask(request, *arguments))
    if not isinstance(content, torch.Tensor) or content.dtype != torch.uint8:
        raise malformed()
    return content.cpu().numpy().tobytes()


class Replayer:
    """A runner that is confined as the submission's is, but gets only its kernels and a copy of its GPU memory.

    The two share no memory. So the submission's host code can neither see a timed tensor nor touch the clock.
    """

    def __init__(self, session: Session, entrant: Entrant, role: str | None = None) -> None:
        self.remote = session.confined(entrant, role, before_the_gpu=rebuild.hold_addresses)
        self.remote.ask(rebuild.start)
        self.cubins: set[int] = set()

    def _carry_contents(self, contestant: Remote, contents: Sequence[Span]) -> None:
        theirs, ours = (remote.gpu_block("contents", BATCH_BYTES) for remote in (contestant, self.remote))
        for batch in batches(contents, BATCH_BYTES):
            spans = [Span(contents[piece.content].address + piece.offset, piece.size) for piece in batch]
            contestant.ask(export.read, spans, theirs)
            self.remote.ask(rebuild.write, batch, ours.copy_(theirs))

    def take_graph(self, contestant: Remote, capture: Callable[..., Any], *arguments: Any) -> None:
        """`capture` is a request that ends in `export.capture`."""
        with contestant.blame():
            try:
                description = Description.model_validate_json(_bytes_from(contestant, capture, *arguments))
            except ValidationError:
                raise malformed() from None
            for number in set(description.cubins) - self.cubins:
                self.remote.ask(rebuild.load_cubin, number, _bytes_from(contestant, export.cubin, number))
                self.cubins.add(number)
            self.remote.ask(rebuild.build, description)
            self._carry_contents(contestant, description.contents)
            self.remote.ask(rebuild.upload)

    def replay(self, values: Any) -> tuple[int, Any]:
        """Gives the time and the output. `values` are for the graph's inputs, in memory that the replayer shares."""
        elapsed_ns, output = self.remote.ask(rebuild.replay, values)
        return elapsed_ns, cloned(self.remote.output(output))
