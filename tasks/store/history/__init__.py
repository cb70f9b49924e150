"""What has happened to each slide: its versions and results, the log, and where it lay."""
