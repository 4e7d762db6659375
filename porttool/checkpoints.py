"""What the checkpoint commands share: options, errors, progress and reading values in pieces."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import numpy as np
from tqdm import tqdm

import flowcompat as flow
from flowcompat.serialization.stored import LazyTensor

_PIECE = 1 << 20
_NUMPY_FLOATS = ("float32", "float64", "complex64", "complex128")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
variant_option = click.option("--variant", metavar="NAME", help="Which of a folder's weights to read, such as fp16.")


class Trouble(click.ClickException):
    """The command could not do its job. Status 1 is kept for `diff` to say that files differ."""

    exit_code = 2


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show a fault of the input as a message, not a traceback."""
    try:
        yield
    except (RuntimeError, ValueError, OverflowError, OSError, MemoryError) as error:
        raise Trouble(printable(str(error))) from error


def progress_bar(label: str, total: int | None) -> tqdm:
    """Return a bar that counts bytes, and appears only on a terminal and after a second."""
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None)


def printable(text: str) -> str:
    """Escape the characters by which text from a file could steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def size_text(nbytes: int) -> str:
    """Write a size in decimal units."""
    return f"{nbytes}B" if nbytes < 1000 else tqdm.format_sizeof(nbytes, "B")


def describe(value: Any) -> str:
    """Summarise a leaf of a checkpoint in one short line."""
    if isinstance(value, (LazyTensor, flow.Tensor)):
        return f"{value.dtype.name} {list(value.shape)}"
    if isinstance(value, np.ndarray):
        return f"numpy {value.dtype} {list(value.shape)}"
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 70
    return printable(brief.repr(value))


def pieces(tensor: LazyTensor) -> Iterator[np.ndarray]:
    """Yield a tensor's values in order, a bounded number at a time, widened where numpy lacks the dtype."""
    for piece in tensor.read().reshape(-1).split(_PIECE):
        if piece.dtype.bits_only:
            piece = piece.view(getattr(flow, f"uint{8 * piece.dtype.itemsize}"))
        elif piece.dtype.name not in _NUMPY_FLOATS and (piece.is_floating_point() or piece.is_complex()):
            piece = piece.to(flow.complex64 if piece.is_complex() else flow.float32)
        yield piece.numpy()
