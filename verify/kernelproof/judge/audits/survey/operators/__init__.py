"""Each public operator's inputs, reference and peers."""
