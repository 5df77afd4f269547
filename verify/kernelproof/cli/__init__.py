"""The commands. Each parses its arguments, calls the logic and prints the result."""
