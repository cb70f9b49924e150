"""People's verdicts, as they apply to the rows of a slide."""
