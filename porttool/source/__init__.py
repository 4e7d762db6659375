"""Finding, reading and understanding a code base, for `rewrite` and `check`."""
