"""A solution in a decode loop."""
