"""One GPU's attention heads of two open models."""
