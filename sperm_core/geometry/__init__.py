"""Curves, tubes and resampling. Points are complex numbers, x + iy."""
