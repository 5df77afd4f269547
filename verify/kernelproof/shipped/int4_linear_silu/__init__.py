"""A linear layer with INT4 weights, and SiLU."""
