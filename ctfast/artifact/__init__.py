"""What is stored: the fitted record, its file, and migrations. A checkpoint is such a file."""
