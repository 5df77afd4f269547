"""What a board from another package is written against: `board` needs no torch, and `problem` does.

The names in those two modules are stable. `scaffold` and `harbor`, which write files for others, are internal.
"""
