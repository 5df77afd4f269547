"""The ways in which a command stops short. Each message is one line that names the cause."""


class InputError(Exception):
    """A wrong call or unreadable input: exit status 2."""


class CannotCheck(InputError):
    """A submission needs something that this machine lacks, which says nothing against it."""


class Refusal(Exception):
    """Readable input that does not hold: exit status 1."""
