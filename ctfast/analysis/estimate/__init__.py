"""Estimates plans' average effects, doubly robustly and with confidence intervals."""
