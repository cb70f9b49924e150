"""Fitting what the untangle stage has learned: the costs of joins, and the confidence."""
