"""The decoder layer, composed from the other packages."""
