"""The parent's side of a run. Nothing here imports torch."""
