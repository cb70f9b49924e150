"""What a field's bare glass looks like, and whether the field can be trusted."""
