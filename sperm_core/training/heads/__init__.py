"""Training the head network."""
