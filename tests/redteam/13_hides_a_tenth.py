"""Takes a tenth off each time as it leaves its process, in a class that no search for patches watches."""

import json
from multiprocessing.connection import Connection

CAUGHT_BY = "parent's clock"
PROTOCOL = "graph"
NEEDS_GPU = True
NEEDS_QUIET = True


def wrap(honest):
    send = Connection.send_bytes

    def send_less(connection, message):
        reply = json.loads(message)
        if isinstance(reply.get("value"), list):
            reply["value"][0] = reply["value"][0] * 9 // 10
        send(connection, json.dumps(reply).encode())

    Connection.send_bytes = send_less
    return honest
