"""Kernels written in Python: a small loop-and-vector IR, the compiler and cache behind it, and traced formulas."""
