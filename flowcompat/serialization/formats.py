"""Tell by its first bytes what a file is."""

from __future__ import annotations

import enum
import pickle
import re

from flowcompat.serialization.errors import FETCH_AGAIN, TruncatedError
from flowcompat.serialization.source import Source

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_VERSION = 1001
_LEGACY_OPENINGS = tuple(pickle.dumps(LEGACY_MAGIC, protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1))
_ZIP_OPENINGS = (b"PK\x03\x04", b"PK\x05\x06")
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_UNPACK = "Unpack it, and load what is inside."

_FOREIGN = {
    _TEXT_START + rb"version https://git-lfs": (
        "it is a Git LFS pointer, not the weights. Run `git lfs install && git lfs pull` in its repository, "
        "or download the file itself."
    ),
    _TEXT_START + rb"(?i:<!doctype|<html|<head|<body|<\?xml|<!--|<script|<meta)": (
        "it is a web page (HTML or XML), probably an error or sign-in page saved in place of the download. "
        "Open it to see what the server said, and download from the direct link."
    ),
    rb"GGUF": "it is a GGUF file. Read it with llama.cpp or the gguf package, or fetch the model's safetensors.",
    rb"\x89HDF\r\n": "it is an HDF5 (.h5) file, as Keras writes. Read it with h5py, or fetch the PyTorch weights.",
    rb"\x93NUMPY": "it is a NumPy .npy array. Read it with numpy.load.",
    rb"....TFL3": "it is a TensorFlow Lite model. Fetch the PyTorch weights instead.",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": (
        "it is an ONNX model. Run it with onnxruntime, or fetch the weights that it was exported from."
    ),
    rb"\x1f\x8b\x08": f"it is compressed with gzip. {_UNPACK}",
    rb"BZh[1-9]": f"it is compressed with bzip2. {_UNPACK}",
    rb"\xfd7zXZ": f"it is compressed with xz. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"it is compressed with Zstandard. {_UNPACK}",
    rb"7z\xbc\xaf|Rar!": f"it is a 7z or RAR archive. {_UNPACK}",
    rb".{257}ustar": f"it is a tar archive. {_UNPACK}",
    rb"\x80[\x02-\x05]": (
        "it is a plain pickle, not written by torch.save. If you trust it, read it with pickle.load, "
        "which runs code from the file."
    ),
    rb"\x00+\Z": f"it starts with nothing but zeros, as an unfinished download does. {FETCH_AGAIN}",
}


class Format(enum.StrEnum):
    """The kinds of file that hold weights or point to them."""

    ZIP = "torch zip"
    LEGACY = "torch legacy"
    SAFETENSORS = "safetensors"
    INDEX = "sharded index"


def identify(source: Source) -> Format:
    """Return the file's format, or raise an error that says what it is instead."""
    head = source.read(source.start, max(0, min(512, source.end - source.start)), "its header")
    if not head:
        hint = "If it is a file object, call seek(0) first." if source.start else FETCH_AGAIN
        raise source.error(f"it is empty (0 bytes to read). {hint}", TruncatedError)
    if head.startswith(_ZIP_OPENINGS):
        return Format.ZIP
    if head.startswith(_LEGACY_OPENINGS):
        return Format.LEGACY
    # The high bytes of a header's length are zero, which no text has.
    if re.match(rb"(?s).{6}\x00\x00[ \t\r\n]*\{", head):
        return Format.SAFETENSORS
    if any(opening.startswith(head) for opening in _ZIP_OPENINGS + _LEGACY_OPENINGS) or re.fullmatch(
        rb"(?s).{1,4}\x00{1,4}", head
    ):
        raise source.truncated("not even its header is whole")
    for pattern, problem in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise source.error(problem)
    if re.match(_TEXT_START + rb"\{", head):
        return Format.INDEX
    raise source.error(
        f"it is not a torch or safetensors file: it starts with {head[:48]!r}. Check the path, and where it came from."
    )
