"""The three kinds of page: the index, a slide, and a sample."""
