"""How each protocol scores its samples. A change to one needs a new version, beside the old one in `table`."""
