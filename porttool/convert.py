"""`porttool convert`: rewrite a checkpoint in another format, dtype or sharding."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

import click

import converters
import flowcompat as flow
from flowcompat.serialization.mismatch import group_keys
from porttool.checkpoints import json_option, plain_errors, printable, progress_bar, size_text, variant_option

_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def _parse_dtype(context: click.Context, parameter: click.Parameter, text: str | None) -> flow.dtype | None:
    if text is None:
        return None
    dtype = vars(flow).get(_SHORT_DTYPES.get(text, text.removeprefix("torch.")))
    if not isinstance(dtype, flow.dtype) or not dtype.is_floating_point:
        raise click.BadParameter(f"{text!r} is not a floating-point dtype such as float16, bfloat16 or float32")
    return dtype


def _parse_size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    if match:
        unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
        if size := int(float(match[1]) * unit):
            return size
    raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")


def _parse_renames(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> list[converters.Rename]:
    try:
        return [converters.Rename(*pair.partition("=")[::2]) for pair in pairs]
    except ValueError as error:
        raise click.BadParameter("write each as OLD=NEW") from error


@click.command()
@click.argument("source", type=click.Path())
@click.argument("destination", type=click.Path())
@click.option("--dtype", metavar="DTYPE", callback=_parse_dtype, help="Cast floating-point tensors, as to float16.")
@click.option("--allow-overflow", is_flag=True, help="Cast even values that are too large for --dtype.")
@click.option("--max-shard-size", metavar="SIZE", callback=_parse_size, help="Split into shards of, say, 2GB.")
@click.option("--strip-prefix", "strip_prefixes", metavar="PREFIX", multiple=True, help="Remove a leading 'module.'.")
@click.option(
    "--rename",
    "renames",
    metavar="OLD=NEW",
    multiple=True,
    callback=_parse_renames,
    help="Replace whole dot-separated parts of each name, after --strip-prefix.",
)
@click.option("--select", metavar="ENTRY", help="Convert only this entry of the checkpoint, such as 'ema'.")
@variant_option
@click.option("--force", "-f", "overwrite", is_flag=True, help="Replace files that exist.")
@json_option
def convert(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Convert between torch and safetensors files, keeping tied weights tied.

    SOURCE is a file, a sharded index or a model folder. No code from it is run. The ending of DESTINATION chooses the
    format: .safetensors, or .pt, .pth, .bin or .ckpt. A folder gets model.safetensors.
    """
    with plain_errors(), progress_bar("Converting", None) as bar:

        def advance(nbytes: int, total: int) -> None:
            bar.total = total
            bar.update(nbytes)

        result = converters.convert(source, destination, progress=advance, **options)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        click.echo("\n".join(map(printable, _render(result))))


def _render(result: converters.Conversion) -> Iterator[str]:
    shards = f" and its {len(result.files) - 1} shards" if len(result.files) > 1 else ""
    origin = f' from "{result.selected}"' if result.selected else ""
    yield f"Wrote {result.tensors:,} tensors{origin} ({size_text(result.nbytes)}) to {result.files[-1]}{shards}"
    if result.tied:
        yield f"Stored once, being tied to other tensors: {group_keys(result.tied)}"
    if result.left_out:
        yield f"Left out, not being weights: {group_keys(result.left_out)}"
