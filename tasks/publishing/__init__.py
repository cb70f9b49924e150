"""Writing an analysis's tables, and keeping what follows from them in step."""
