"""The `speheatal` engine, after Shi et al. (2025). It uses no weights but SAM's."""
