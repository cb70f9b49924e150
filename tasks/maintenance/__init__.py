"""Freeing space in a store, and removing slides from it."""
