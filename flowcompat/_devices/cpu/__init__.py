"""The tuned CPU kernels."""
