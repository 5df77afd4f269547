"""A vocabulary's cross-entropy, and its gradient."""
