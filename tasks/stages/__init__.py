"""The stages, a module each. `table.py` puts them in order."""
