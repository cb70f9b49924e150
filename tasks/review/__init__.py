"""What reviewers and readers do with a store: give verdicts, compare them, calibrate."""
