"""How exactly tails of a known shape are measured."""
