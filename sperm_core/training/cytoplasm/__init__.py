"""Training the network that outlines residual cytoplasm."""
