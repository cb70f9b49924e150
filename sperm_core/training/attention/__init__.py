"""What the `attention` network is taught, and how it is marked."""
