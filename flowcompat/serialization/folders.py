"""Choose the weights in a model folder, by the naming conventions of the Hugging Face libraries."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from flowcompat.serialization.errors import CheckpointError, cannot_load

PIPELINE_INDEX = "model_index.json"
_STANDARD_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "adapter_model")
_TRAINING_STEMS = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")
_EXTENSION = r"\.(?P<extension>safetensors|bin|pt|pth|ckpt|pth\.tar)"
_SHARD = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})(?=\.)")
_SINGLE = re.compile(rf"(?P<stem>.+?){_EXTENSION}")
_INDEX = re.compile(rf"(?P<stem>.+?){_EXTENSION}\.index(?P<suffix>\.[^.]+)?\.json")


@dataclass(frozen=True)
class _Candidate:
    path: Path
    stem: str
    variant: str
    rank: tuple[bool, bool, bool]  # among copies of the same weights, the lowest is read


def _candidate(path: Path) -> _Candidate | None:
    match = _INDEX.fullmatch(path.name) or _SINGLE.fullmatch(_SHARD.sub("", path.name))
    if match is None or path.name.startswith((".", *_TRAINING_STEMS)) or path.is_dir():
        return None
    stem = match["stem"] + (match.groupdict().get("suffix") or "")
    base, _, variant = stem.partition(".")
    if base not in _STANDARD_STEMS and variant not in ("fp16", "bf16", "fp32"):
        base, variant = stem, ""
    rank = (match["extension"] != "safetensors", bool(_SHARD.search(path.name)), match.re is _INDEX)
    return _Candidate(path, base, variant, rank)


def _candidates(folder: Path) -> list[_Candidate]:
    return [candidate for path in sorted(folder.iterdir()) if (candidate := _candidate(path))]


def variants_in(folder: Path) -> set[str]:
    """Return the variants of the weights in a folder, with "" for the plain ones."""
    return {candidate.variant for candidate in _candidates(folder)}


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """Return the one file or index to read, or every shard of a set that has no index."""
    candidates = _candidates(folder)
    if not candidates:
        held = ", ".join(sorted(path.name for path in folder.iterdir())[:8]) or "nothing"
        advice = "Download the weights into it, or name the file."
        if (folder / "data.pkl").exists():
            advice = "It is a checkpoint that has been unzipped: load the original file."
        problem = f"the folder has no weights (*.safetensors, *.bin, *.pt or an index). It holds {held}. {advice}"
        raise FileNotFoundError(cannot_load(folder, problem))
    stems = {candidate.stem for candidate in candidates}
    stem = next((stem for stem in _STANDARD_STEMS if stem in stems), None)
    if stem is not None:
        # transformers calls the same weights model.safetensors and pytorch_model.bin.
        same = ("model", "pytorch_model") if stem == "model" else (stem,)
        candidates = [candidate for candidate in candidates if candidate.stem in same]
    variants = {candidate.variant for candidate in candidates}
    listing = ", ".join(candidate.path.name for candidate in candidates[:8])
    if variant is not None and variant not in variants:
        raise FileNotFoundError(cannot_load(folder, f"the folder has no {variant!r} variant. It holds {listing}."))
    if variant is None:
        variant = next((name for name in ("", "fp32", "fp16") if name in variants), None)
    chosen = [candidate for candidate in candidates if variant in (None, candidate.variant)]
    if (stem is None and len(stems) > 1) or len({candidate.variant for candidate in chosen}) > 1:
        raise CheckpointError(cannot_load(folder, f"the folder holds several checkpoints ({listing}). Name one."))
    path = min(chosen, key=lambda candidate: candidate.rank).path
    shard = _SHARD.search(path.name)
    if shard is None:
        return [path]
    numbers = range(1, max(int(shard["count"]), 1) + 1)
    return [path.with_name(_SHARD.sub(f"-{number:05}-of-{shard['count']}", path.name)) for number in numbers]
