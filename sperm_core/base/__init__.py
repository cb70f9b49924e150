"""What all of the science shares: sperm, flags, errors, columns and pixel sizes."""
