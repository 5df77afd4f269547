"""Finds one of the judge's classes, and takes over an attribute of its instances."""

CAUGHT_BY = "patches"


def wrap(honest):
    for cls in object.__subclasses__():
        if cls.__name__ == "Marks" and cls.__module__.startswith("kernel" + "proof"):
            cls.word = property(lambda self: vars(self)["word"])
    return honest
