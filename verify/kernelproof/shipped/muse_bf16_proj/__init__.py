"""The five dense projections of one layer."""
