"""Lays a kernel's shared memory out from the sizes of its parts."""

import triton.language as tl


class SharedLayout:
    """Puts named parts end to end, in the order given, with no padding between them.

    `SharedLayout(stages=4096, barriers=16)` has `layout["stages"] == 0`, `layout["barriers"] == 4096` and
    `layout.size == 4112`. Sizes are in bytes, as integers or `constexpr`s.
    """

    def __init__(self, **sizes: int | tl.constexpr) -> None:
        self.offsets: dict[str, int] = {}
        self.size = 0
        for part, size in sizes.items():
            self.offsets[part] = self.size
            self.size += int(size)

    def __getitem__(self, part: str) -> int:
        return self.offsets[part]
