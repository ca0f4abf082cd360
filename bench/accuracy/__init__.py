"""Accuracy experiments: simulators with known counterfactuals, baselines and real tables."""
