"""Other tools' formats: a board as a Harbor task, and the package of a new board."""
