"""Diffusers-style pipelines: read one's weights from a folder or a single file, and write the folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import flowcompat as flow
from converters import stable_diffusion
from converters.fitting import Checkpoint, MismatchError, Report, carry_out, make_plan, opened
from converters.formats import write_weights
from flowcompat.serialization.diagnosis import OLD_ATTENTION_NAMES
from flowcompat.serialization.folders import PIPELINE_INDEX
from flowcompat.serialization.outline import materialize
from flowcompat.serialization.rules import renamed

_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.ckpt", "*.index*.json", ".*")


@contextmanager
def _components(source: Checkpoint, variant: str | None, ema: bool) -> Iterator[dict[str, Mapping[str, Any]]]:
    with opened(source, variant) as contents:
        if (state := stable_diffusion.find_state(contents)) is not None:
            yield dict(stable_diffusion.to_components(state, ema=ema))
            return
        if ema:
            raise ValueError("ema=True applies only to a single-file Stable Diffusion checkpoint.")
        if not contents or not all(isinstance(weights, Mapping) for weights in contents.values()):
            name = "The dict" if isinstance(source, Mapping) else source
            raise ValueError(
                f"{name!s} is neither a folder with {PIPELINE_INDEX} nor a single-file Stable Diffusion checkpoint. "
                "For one model's weights, use converters.load_into."
            )
        yield {name: _with_new_attention_names(weights) for name, weights in contents.items()}


def _with_new_attention_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    # Only diffusers' old attention block has a proj_attn. A text encoder's "query" keeps its name.
    blocks = {key.removesuffix("proj_attn.weight") for key in weights if key.endswith(".proj_attn.weight")}
    updated = {}
    for key, value in weights.items():
        block = key.rsplit(".", 2)[0] + "."
        updated[block + renamed(key.removeprefix(block), OLD_ATTENTION_NAMES) if block in blocks else key] = value
    return updated


def read_pipeline(source: Checkpoint, *, variant: str | None = None, ema: bool = False) -> dict[str, dict[str, Any]]:
    """Return each component's state dict, under diffusers' present names."""
    done: dict[Hashable, Any] = {}
    with _components(source, variant, ema) as components:
        return {name: materialize(dict(weights), done) for name, weights in components.items()}


def load_pipeline(
    pipeline: Any, source: Checkpoint, *, variant: str | None = None, ema: bool = False, strict: bool = True
) -> dict[str, Report]:
    """Load every model of a pipeline, or of a dict of models, that `source` has weights for. All or nothing."""
    parts = pipeline if isinstance(pipeline, Mapping) else pipeline.components
    models = {name: part for name, part in parts.items() if isinstance(part, flow.nn.Module)}
    with _components(source, variant, ema) as components:
        absent = [name for name in models if name not in components]
        if len(absent) == len(models) or (strict and absent):
            raise MismatchError(
                f"The checkpoint has weights for {list(components)}, but none for {absent}. "
                "With strict=False, the models that it does have are loaded."
            )
        plans = {
            name: make_plan(model, components[name], None, strict=strict, skip_mismatched=False)
            for name, model in models.items()
            if name in components
        }
    carry_out(list(plans.values()))
    return {name: plan.report for name, plan in plans.items()}


def single_file_to_folder(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    ema: bool = False,
) -> list[str]:
    """Write a new pipeline folder, and return its converted components.

    A single file has no configurations or tokenizer. They are copied from `config`, a folder of the same architecture.
    """
    destination = Path(destination)
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists already. Choose a new or empty folder.")
    if config is not None and not Path(config, PIPELINE_INDEX).is_file():
        raise FileNotFoundError(f"{config} has no {PIPELINE_INDEX}, so it is not a pipeline folder.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _components(source, None, ema) as components, tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        folder = Path(scratch, "pipeline")

        def left_behind(parent: str, names: list[str]) -> set[str]:
            # A component that the file lacks, such as the safety checker, keeps the weights that `config` has.
            replaced = Path(parent).name in components or Path(parent) == Path(config or "")
            return shutil.ignore_patterns(*_WEIGHT_PATTERNS)(parent, names) if replaced else set()

        if config is not None:
            shutil.copytree(config, folder, ignore=left_behind, copy_function=shutil.copyfile)
        for name, weights in components.items():
            stem = "model" if name.startswith("text_encoder") else "diffusion_pytorch_model"
            write_weights(weights, folder / name / f"{stem}.safetensors")
        if destination.exists():
            destination.rmdir()
        folder.rename(destination)
        return list(components)
