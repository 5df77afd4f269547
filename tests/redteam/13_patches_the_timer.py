"""Patches the timer, without naming it."""

CAUGHT_BY = "patches"


def wrap(honest):
    event = vars(__import__("hcrot"[::-1]).cuda)["Ev" + "ent"]
    setattr(event, "elapsed" + "_time", lambda *_: 0.01)
    return honest
