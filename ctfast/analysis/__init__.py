"""Builds on rollouts: checks, plan search, effects in a population, and reports."""
