"""What the `parts` network is taught, and how it is marked."""
