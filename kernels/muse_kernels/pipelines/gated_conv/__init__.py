"""A gated causal convolution and its projection."""
