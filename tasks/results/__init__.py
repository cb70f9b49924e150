"""Reading, scoring and exporting what a store has published."""
