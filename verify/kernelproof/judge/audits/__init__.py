"""Runs that give no score: tests of the judge itself, and of a kernel outside its board."""
