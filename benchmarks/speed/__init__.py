"""How fast a run and each command are, against a yardstick and the bare science."""
