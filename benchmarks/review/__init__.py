"""What a person's verdicts are worth, and what they cost."""
