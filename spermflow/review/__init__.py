"""The app: the report's pages, always current, with judging, blind reading and signing."""
