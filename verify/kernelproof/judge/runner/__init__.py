"""What runs in a runner: a process that calls one implementation when the worker asks, and is trusted with nothing."""
