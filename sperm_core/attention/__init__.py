"""The `attention` engine: the network of Chen et al. (2024), section III-A."""
