"""The errors of reading a checkpoint. Each names the file, the cause and the next step."""

from __future__ import annotations

import pickle

FETCH_AGAIN = "Download or copy it again."


class CheckpointError(RuntimeError, pickle.UnpicklingError):
    """A file cannot be loaded. It is both of the types that callers of `torch.load` catch."""


class TruncatedError(CheckpointError, EOFError):
    """A file ends before its contents do."""


class UnsafeCheckpointError(CheckpointError):
    """A file asks for a class or function that has not been allowed."""


class Malformed(ValueError):
    """A fault found by code that does not know which file it is reading. It ends as a `CheckpointError`."""


class Unsupported(Malformed):
    """A sound file holds something that flowcompat lacks."""


def cannot_load(name: object, problem: str) -> str:
    """Word an error about the file `name`."""
    return f"Cannot load {name}: {problem}"
