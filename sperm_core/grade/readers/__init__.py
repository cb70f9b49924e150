"""Learning from people's verdicts: fitting the score, calibrating, and when a review may stop."""
