"""CON2DIS and mask splicing, from Shi et al. (2025). They need only binary masks."""
