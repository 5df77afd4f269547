"""How the worker and its runners talk: requests on a socket, tensors in shared memory, and marks for the clock."""
