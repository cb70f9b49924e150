"""Training the engines' networks."""
