"""Two solutions, timed alternately in one process."""
