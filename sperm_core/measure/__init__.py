"""From one sperm's mask to its measurements."""
