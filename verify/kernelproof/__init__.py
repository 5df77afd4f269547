"""Judges, publishes and audits kernels for the Open Kernel Challenge.

The public interface is the `kernelproof` command, the record formats and `kernelproof.plugin`. The other
modules are internal.
"""

from pathlib import Path

__version__ = "0.1.0"
PACKAGE = Path(__file__).resolve().parent
