"""From raw samples to a score."""
