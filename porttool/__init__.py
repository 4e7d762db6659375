"""The command line: run, port and check programs, and work with checkpoints."""
