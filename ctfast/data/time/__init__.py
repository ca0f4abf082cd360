"""Reads times, and finds the calendar that they follow."""
