"""Judges, publishes and audits kernels for the Open Kernel Challenge.

The public interface is the `kernelproof` command and the record formats. These modules are internal.
"""
