"""The HTML report: an index, and a page for each slide."""
