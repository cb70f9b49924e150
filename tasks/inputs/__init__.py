"""Finding a run's slides, fields and labels in folders and sample sheets."""
