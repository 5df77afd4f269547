"""An example of a board in a package of its own: weights to prepare, a probe and the graph protocol."""
