"""One GPU's 4-bit experts of three open models."""
