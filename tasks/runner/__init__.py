"""Taking slides through the stages, and computing only what is not cached."""
