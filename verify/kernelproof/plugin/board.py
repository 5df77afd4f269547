"""For the module that a plug-in's entry point names. Audits import it, so it must not import torch."""

from kernelproof.boards.board import Board, Case, Work, numbered, probing, varying

__all__ = ["Board", "Case", "Work", "numbered", "probing", "varying"]
