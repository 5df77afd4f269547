"""The routed experts of a single token, on the streaming kernel's weights."""
