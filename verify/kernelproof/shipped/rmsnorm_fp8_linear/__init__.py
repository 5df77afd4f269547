"""RMSNorm, and a linear layer whose two operands are quantised to FP8 in the call."""
