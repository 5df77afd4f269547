"""The formats of the experts' weights. Each says how to pack a unit and how to decode it."""
