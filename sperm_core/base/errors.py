"""Errors whose message is written for the user."""


class InputError(ValueError):
    """Something that the user gave is wrong. Trying again unchanged cannot help."""
