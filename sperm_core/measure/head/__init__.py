"""Measuring a head: its ellipse, outline, shape and parts."""
