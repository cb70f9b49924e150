"""How steady the grade is, and how it agrees with experts."""
