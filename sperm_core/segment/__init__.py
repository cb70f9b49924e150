"""The `parts` engine's network: from a field to maps of its parts."""
