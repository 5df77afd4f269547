"""One whole decoder layer."""
