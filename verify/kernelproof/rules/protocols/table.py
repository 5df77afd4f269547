"""Every protocol that a record may name."""

from pathlib import Path

from kernelproof.errors import InputError
from kernelproof.plugin.board import Board
from kernelproof.records.base import ProtocolId
from kernelproof.rules.protocols.eager import EAGER, EAGER_1
from kernelproof.rules.protocols.graph import GRAPH
from kernelproof.rules.protocols.protocol import Protocol

PROTOCOLS = (GRAPH, EAGER_1, EAGER)  # a later version after an earlier one


def protocol_of(recorded: ProtocolId, path: Path | None = None) -> Protocol:
    for protocol in PROTOCOLS:
        if protocol.id == recorded:
            return protocol
    where = f"{path}: " if path else ""
    raise InputError(
        f'{where}this kernelproof does not know version {recorded.version} of a protocol "{recorded.name}"'
    )


def is_superseded(recorded: ProtocolId) -> bool:
    return any(own.name == recorded.name and own.version > recorded.version for own in PROTOCOLS)


def present_protocol(board: Board) -> Protocol:
    latest = {protocol.name: protocol for protocol in PROTOCOLS}
    if board.protocol not in latest:
        raise InputError(f'{board.name} names the protocol "{board.protocol}"; there are {" and ".join(latest)}')
    return latest[board.protocol]
