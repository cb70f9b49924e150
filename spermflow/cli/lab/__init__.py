"""The commands that tie results to a lab's own microscope and readers."""
