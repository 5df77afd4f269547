"""Other tools' formats: their problems as boards, a board as a Harbor task, and the package of a new board."""
