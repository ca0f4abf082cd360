"""What every layer shares: errors, limits, whole-file writes and the hash."""
