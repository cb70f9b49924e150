"""Measuring midpiece and tail, along their centreline."""
