"""Triton kernels and their launchers. They install as ctfast.kernels."""
