"""The published baselines, compact, in plain PyTorch, on the same encoded tables as ctfast."""
