"""Checks whether an answer can be trusted: support, feedback, calibration and held-out error."""
