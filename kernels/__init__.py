"""This package holds the Triton kernels and their launchers. It installs as ctfast.kernels."""
