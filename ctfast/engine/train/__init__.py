"""Trains networks: settings, batches, epochs and processes."""
