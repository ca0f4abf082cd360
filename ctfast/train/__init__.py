"""From a table to a fitted record: settings, batches, epochs and processes."""
