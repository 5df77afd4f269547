"""An example board from outside the core: four small operations of a transformer."""
