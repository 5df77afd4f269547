"""Tells the server's log who serves each part."""

import functools
import logging

from muse_kernels.servers.sglang import SWITCH

LOG = logging.getLogger("muse_kernels")


@functools.cache  # so each line comes once
def report(part: str, obstacle: str | None = None) -> None:
    if obstacle:
        LOG.warning("%s: %s is SGLang's, because %s", SWITCH, part, obstacle)
    else:
        LOG.info("%s: %s is ours", SWITCH, part)
