"""Processes that are wholly ours: starting them, setting them up, and ending them."""
