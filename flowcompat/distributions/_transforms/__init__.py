"""The classes of `transforms`, by family."""
