"""Times flowcompat beside PyTorch: `python -m benchmarks --help`."""
