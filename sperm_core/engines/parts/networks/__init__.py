"""The networks, in PyTorch: one that maps a field, and one that looks again at each head."""
