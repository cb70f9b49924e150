"""What the command tells a script."""

DONE = 0
ABORTED = 1
"""Worth running again."""
REFUSED = 2
"""Before any work."""
DONE_EXCEPT = 3
"""For the fields or slides that it listed."""
