"""A slide's way from files to tables, with no server."""
