"""Four small operations of a transformer, on a GPU or a CPU."""
