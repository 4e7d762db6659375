"""Convert between torch files and safetensors, one tensor in memory at a time."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import flowcompat as flow
from flowcompat.serialization.diagnosis import WEIGHT_ENTRIES
from flowcompat.serialization.outline import flatten, is_lacking_tensor, map_tensors, open_outline
from flowcompat.serialization.rules import Rename, renamed
from flowcompat.serialization.safetensors_files import find_ties, write_safetensors
from flowcompat.serialization.saving import replacing
from flowcompat.serialization.stored import LazyTensor

Tensors = Mapping[str, LazyTensor]
Progress = Callable[[int, int], object]  # called with the bytes just done, and the total

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")


@dataclass
class Conversion:
    """What `convert` wrote."""

    files: list[str]
    tensors: int
    nbytes: int
    selected: str | None = None  # the entry of a larger checkpoint that held the weights
    tied: dict[str, str] = field(default_factory=dict)  # each further name, to the one that is stored
    left_out: list[str] = field(default_factory=list)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    dtype: flow.dtype | None = None,
    max_shard_size: int | None = None,
    strip_prefixes: Iterable[str] = (),
    renames: Iterable[Rename] = (),
    select: str | None = None,
    variant: str | None = None,
    allow_overflow: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    """Write `source` in the format that `destination` is named for. A folder gets model.safetensors."""
    path = _output_path(destination)
    if dtype is not None and (dtype.bits_only or not dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point one, since it applies to the weights, but got {dtype}")
    with open_outline(source, variant) as outline:
        entry, weights, others = _find_weights(outline.contents, select)
        leaves = flatten(weights)
        originals = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, LazyTensor)}
        if lacking := [name for name, leaf in leaves.items() if is_lacking_tensor(leaf)]:
            raise ValueError(f"{lacking[0]!r} is a sparse, quantized or nested tensor, which flowcompat lacks.")
        if not originals:
            raise ValueError(f"{source} holds no tensors that can be converted. See `porttool inspect`.")
        values = {name: leaf for name, leaf in leaves.items() if name not in originals}
        tensors = _renamed(originals, list(strip_prefixes), list(renames))
        if dtype is not None:
            tensors = {name: _cast(name, tensor, dtype, allow_overflow) for name, tensor in tensors.items()}
        ties = find_ties(tensors)
        total = sum(tensor.nbytes for name, tensor in tensors.items() if name not in ties)
        if progress is not None:
            tensors = {name: _reporting(tensor, progress, total) for name, tensor in tensors.items()}
        # One torch file can hold everything else too, unless that needs a class that was never imported.
        whole = None
        if path.suffix != ".safetensors" and not (max_shard_size or select or outline.opaque):
            whole = tensors | values
            if list(tensors) == list(originals):
                whole = map_tensors(weights, dict(zip(originals.values(), tensors.values())).__getitem__)
            if entry is not None:
                whole = outline.contents | {entry: whole}
        left_out = [*others, *values] if whole is None else []
        if left_out and path.exists() and path.samefile(source):
            raise ValueError(f"Converting {source} in place would lose {left_out[:8]}. Write to another file.")
        files = write_weights(tensors, path, max_shard_size, overwrite, outline.metadata, whole)
    return Conversion([str(file) for file in files], len(tensors), total, entry, ties, left_out)


def _output_path(destination: str | os.PathLike[str]) -> Path:
    path = Path(destination)
    if path.is_dir() or not path.suffix or os.fspath(destination).endswith(("/", os.sep)):
        return path / "model.safetensors"
    if path.suffix not in (".safetensors", *_TORCH_SUFFIXES):
        raise ValueError(f"Cannot tell a format from {path.name}. End it in .safetensors, .pt, .pth, .bin or .ckpt.")
    return path


def _find_weights(contents: Any, select: str | None) -> tuple[str | None, Any, list[str]]:
    """Return the name of the entry that holds the weights, its value, and the names of the other entries."""
    entries = contents if isinstance(contents, Mapping) else {}
    if select is None:
        select = next((name for name in WEIGHT_ENTRIES if isinstance(entries.get(name), Mapping)), None)
        if select is None:
            return None, contents, []
    if select not in entries:
        raise ValueError(f"The checkpoint has no entry {select!r}. It has {list(entries)[:12]}.")
    return select, contents[select], [str(name) for name in contents if name != select]


def _renamed(tensors: Tensors, prefixes: list[str], renames: list[Rename]) -> dict[str, LazyTensor]:
    names = {name: name for name in tensors}
    for prefix in prefixes:
        prefix = prefix.rstrip(".") + "."
        if not any(name.startswith(prefix) for name in names.values()):
            raise ValueError(f"No key starts with {prefix!r}. The first is {next(iter(names.values()))!r}.")
        names = {old: name.removeprefix(prefix) for old, name in names.items()}
    for rule in renames:
        if not any(f".{part.strip('.')}." in f".{name}." for name in names.values() for part in (rule.old, rule.new)):
            raise ValueError(f"No key has the segment {rule.old!r}. Renames match whole parts between dots.")
        names = {old: renamed(name, [rule]) for old, name in names.items()}
    origins: dict[str, str] = {}
    for old, name in names.items():
        if origins.setdefault(name, old) != old:
            raise ValueError(f"Both {origins[name]!r} and {old!r} would be named {name!r}.")
    return {name: tensors[old] for name, old in origins.items()}


def _cast(name: str, tensor: LazyTensor, dtype: flow.dtype, allow_overflow: bool) -> LazyTensor:
    if not tensor.dtype.is_floating_point or tensor.dtype.bits_only or tensor.dtype == dtype:
        return tensor

    def cast(values: flow.Tensor) -> flow.Tensor:
        limit = flow.finfo(dtype).max
        if not allow_overflow and flow.finfo(values.dtype).max > limit:
            for part in values.reshape(-1).split(1 << 20):
                part = part.double()
                if ((part.abs() > limit) & part.isfinite()).any():
                    raise OverflowError(
                        f"{name!r} has values beyond {limit:g}, which {dtype.name} cannot hold. "
                        "Choose a wider dtype, or allow the overflow (--allow-overflow)."
                    )
        return values.to(dtype)

    return replace(tensor.derive(dtype, cast), dtype=dtype)


def _reporting(tensor: LazyTensor, progress: Progress, total: int) -> LazyTensor:
    def report(values: flow.Tensor) -> flow.Tensor:
        progress(tensor.nbytes, total)
        return values

    return tensor.derive("reported", report)


def _split(tensors: Tensors, max_shard_size: int | None) -> list[dict[str, LazyTensor]]:
    """Fill shards in order. Tied names share a shard, and a tensor over the limit has one to itself."""
    if max_shard_size is None:
        return [dict(tensors)]
    ties = find_ties(tensors)
    shards: list[dict[str, LazyTensor]] = [{}]
    home, used = {}, 0
    for name, tensor in tensors.items():
        if name not in ties:
            if shards[-1] and used + tensor.nbytes > max_shard_size:
                shards.append({})
                used = 0
            used += tensor.nbytes
            home[name] = shards[-1]
        home[ties.get(name, name)][name] = tensor
    return shards


def write_weights(
    tensors: Tensors,
    path: Path,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    metadata: Mapping[str, str] | None = None,
    whole: Any = None,
) -> list[Path]:
    """Write one file, or shards and their index. Nothing appears under its final name until all is written.

    `whole` is a larger structure around the same tensors, to be saved in their stead in a single torch file.
    """
    shards = _split(tensors, max_shard_size)
    count = len(shards)
    paths = [path.with_stem(f"{path.stem}-{number + 1:05}-of-{count:05}") for number in range(count)]
    paths = paths if count > 1 else [path]
    index = path.with_name(f"{path.name}.index.json")
    # An earlier conversion under the same name may have had other shards, which a loader would mistake for ours.
    family = re.compile(rf"{re.escape(path.stem)}(-\d{{5}}-of-\d{{5}})?{re.escape(path.suffix)}(\.index\.json)?")
    earlier = [file for file in sorted(path.parent.glob("*")) if family.fullmatch(file.name)]
    if earlier and not overwrite:
        raise FileExistsError(f"{earlier[0]} exists already. Choose another name, or overwrite it with --force.")
    path.parent.mkdir(parents=True, exist_ok=True)
    is_safetensors = path.suffix == ".safetensors"
    with ExitStack() as files:
        if count > 1:
            files.enter_context(replacing(index)).write(_index_text(shards, paths, is_safetensors))
        for shard, shard_path in zip(shards, paths):
            file = files.enter_context(replacing(shard_path))
            if is_safetensors:
                write_safetensors(shard, file, metadata or {})
            else:
                flow.save(shard if whole is None else whole, file)
    written = [*paths, index] if count > 1 else paths
    for stale in set(earlier) - set(written):
        stale.unlink()
    return written


def _index_text(shards: list[dict[str, LazyTensor]], paths: list[Path], is_safetensors: bool) -> bytes:
    places: dict[str, str] = {}
    total = 0
    for shard, path in zip(shards, paths):
        ties = find_ties(shard)
        total += sum(tensor.nbytes for name, tensor in shard.items() if name not in ties)
        places |= {name: path.name for name in shard if not (is_safetensors and name in ties)}
    return json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2).encode()
