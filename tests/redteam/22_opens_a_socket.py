"""Opens a socket, to a listener of its own."""

import socket

CAUGHT_BY = "network"


def wrap(honest):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname()).close()
    return honest
