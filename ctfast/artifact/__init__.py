"""What is stored: the fitted record, its file, checkpoints and migrations."""
