"""The operators behind `torchvision.io`, on Pillow, which torchvision itself requires."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

import flowcompat as flow
from flowcompat import Tensor
from flowcompat._ops import operator_in

_operator = operator_in("image")
_READ_MODES = {0: None, 1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the value of `ImageReadMode`


@_operator
def read_file(filename: str) -> Tensor:
    """A file's bytes."""
    try:
        return flow.from_numpy(np.fromfile(filename, np.uint8))
    except OSError as error:
        raise RuntimeError(str(error)) from error


@_operator
def write_file(filename: str, data: Tensor) -> None:
    """Write bytes to a file."""
    Path(filename).write_bytes(_bytes(data))


def _bytes(data: Tensor) -> bytes:
    if data.dtype is not flow.uint8 or data.ndim != 1:
        raise RuntimeError(f"expected a 1-dimensional uint8 tensor, got {data.dtype} of shape {list(data.shape)}")
    return data.numpy().tobytes()


def _pixels(picture: Image.Image) -> Tensor:
    return flow.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def _decode(data: Tensor, formats: list[str], mode: int = 0, upright: bool = False) -> Tensor:
    encoded = _bytes(data)
    try:
        picture: Image.Image = Image.open(io.BytesIO(encoded), formats=formats)
        if picture.format == "GIF":
            frames = [_pixels(frame.convert("RGB")) for frame in ImageSequence.Iterator(picture)]
            return flow.stack(frames).squeeze(0)
        wanted = _READ_MODES[mode] or ("L" if picture.mode == "1" else picture.mode)
        if picture.format == "PNG" and encoded[24] == 16 and (picture.mode, mode) not in (("I;16", 0), ("I;16", 1)):
            raise NotImplementedError(
                "flowcompat reads 16-bit PNG files only as plain grey: Pillow keeps 8 bits of others"
            )
        if picture.mode == "I;16":
            wanted = picture.mode
        picture.draft(wanted, None)  # a JPEG's grey is its luma channel, not a mix of its colours
        return _pixels((ImageOps.exif_transpose(picture) if upright else picture).convert(wanted))
    except OSError as error:
        raise RuntimeError(f"could not decode the data as {' or '.join(formats)}: {error}") from error


@_operator
def decode_image(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    """Pixels (C, H, W) from the bytes of a JPEG, PNG, GIF or WebP file."""
    return _decode(data, ["JPEG", "PNG", "GIF", "WEBP"], mode, apply_exif_orientation)


@_operator
def decode_jpeg(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    """Pixels from the bytes of a JPEG file."""
    return _decode(data, ["JPEG"], mode, apply_exif_orientation)


@_operator
def decode_png(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    """Pixels from the bytes of a PNG file."""
    return _decode(data, ["PNG"], mode, apply_exif_orientation)


@_operator
def decode_webp(data: Tensor, mode: int) -> Tensor:
    """Pixels from the bytes of a WebP file."""
    return _decode(data, ["WEBP"], mode)


@_operator
def decode_gif(data: Tensor) -> Tensor:
    """Pixels from the bytes of a GIF file, with a leading dimension if it has several frames."""
    return _decode(data, ["GIF"])


def _encode(image: Tensor, format: str, **options: Any) -> Tensor:
    if image.dtype is not flow.uint8 or image.ndim != 3 or len(image) not in (1, 3):
        raise RuntimeError(f"expected a uint8 image with 1 or 3 channels first, got {image.dtype} {list(image.shape)}")
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, format, **options)
    return flow.frombuffer(bytearray(file.getvalue()), dtype=flow.uint8)


@_operator
def encode_jpeg(image: Tensor, quality: int) -> Tensor:
    """The bytes of a JPEG file."""
    return _encode(image, "JPEG", quality=quality)


@_operator
def encode_png(image: Tensor, compression_level: int) -> Tensor:
    """The bytes of a PNG file."""
    return _encode(image, "PNG", compress_level=compression_level)
