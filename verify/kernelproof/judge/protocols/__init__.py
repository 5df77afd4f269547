"""How each protocol times a case in the worker. `rules.protocols` has how each is scored."""
