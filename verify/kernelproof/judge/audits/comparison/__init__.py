"""Two solutions, timed alternately on the same inputs."""
