"""Training the `parts` engine's network."""
