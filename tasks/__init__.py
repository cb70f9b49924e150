"""One short module per stage (read an artifact, call `sperm_core`, write one), and the store."""
