"""What people decided, which no run can compute again: labels, verdicts and removals."""
