"""How well predicted masks agree with labels."""
