"""Heads: finding them in the maps, looking at each again, and drawing them."""
