"""What porting one file has to know about the others, and about the installed libraries.

The other files are only searched as text, which is quick. A false hit costs nothing but a kept name.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

TORCH, ENGINE = "torch", "flowcompat"
ALIASES = ("flow", "fc", ENGINE)

# Libraries that use torch without requiring it, or that may not be installed where the port is made.
_LIBRARIES = """accelerate bitsandbytes botorch captum clip datasets deepspeed detectron2 diffusers e3nn einops
    fairscale fastai flair gpytorch ignite keras kornia lightning mmcv mmengine monai open_clip optimum peft pyro
    sentence_transformers skorch speechbrain stable_baselines3 tensordict timm transformers trl ultralytics whisper
    xformers"""
_NAMED_AFTER_TORCH = re.compile(r"(?:^|[._])(?:py)?torch")
_OWNER = re.compile(r"""\b(\w+)(?:\.|,\s*\\?["'])\Z""")
_FROM_IMPORT = re.compile(r"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\([^)]*\)|(?:\\\r?\n|[^\r\n])*)")


@dataclass(frozen=True)
class Surroundings:
    """One file's view of its project."""

    shared: frozenset[str] = frozenset()  # its globals that other modules use; "*" for all the public ones
    own_packages: frozenset[str] = frozenset()
    libraries: frozenset[str] = frozenset()

    def needs_torch(self, module: str) -> bool:
        """Whether importing `module` may run somebody else's `import torch`."""
        package = module.partition(".")[0]
        if package in ("", TORCH, ENGINE, "mock_torch") or package in self.own_packages:
            return False
        # Such as torchvision and safetensors.torch, but not a function with torch in its name.
        return package in self.libraries or bool(_NAMED_AFTER_TORCH.search(package)) or TORCH in module.split(".")


def survey(files: Sequence[Path], readers: Sequence[Path], watched: Sequence[str]) -> dict[Path, Surroundings]:
    """The surroundings of each of `files`, given that `readers` may use their globals with the `watched` names."""
    shared = defaultdict(set)
    for reader in readers:
        for module, name in _borrowed(reader, watched):
            shared[module].add(name)
    packages = defaultdict(set)
    for file in files:
        top = file
        while (top.parent / "__init__.py").exists() and top.parent != top:
            top = top.parent
        packages[top.parent.parent if top.parent.name == "src" else top.parent].add(top.stem)
    libraries = frozenset({*_LIBRARIES.split(), *_installed_libraries()})
    return {
        file: Surroundings(
            frozenset(shared[file.parent.name if file.stem == "__init__" else file.stem]),
            frozenset(name for folder in file.parents for name in packages.get(folder, ())),
            libraries,
        )
        for file in files
    }


def _borrowed(reader: Path, watched: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The last part of a module's name, and a global that `reader` takes from it."""
    try:
        text = reader.read_text("utf-8", "replace")
    except OSError:
        return  # reported when its turn to be ported comes
    if reader.suffix.lower() == ".ipynb":
        text = re.sub(r'\\n",\s*"', "\n", text)
    for source, items in _FROM_IMPORT.findall(text):
        module = source.rpartition(".")[2] or reader.parents[min(len(source), len(reader.parents)) - 1].name
        yield from ((module, name) for name in re.findall(r"\w+|^\*", items) if name == "*" or name in watched)
    for name in watched:
        # `module.torch`, also in a target of `patch`, and `getattr(module, "torch")` and its kin.
        hits = re.finditer(rf"""{name}\b(?<=[."']{name})""", text)  # a pattern that begins with a literal is quick
        owners = (_OWNER.search(text, max(hit.start() - 100, 0), hit.start()) for hit in hits)
        for owner in {found[1] for found in owners if found}:
            originals = re.findall(rf"\b(\w+) +as +{owner}\b", text) if f" as {owner}" in text else []
            yield from ((module, name) for module in (owner, *originals))


def _installed_libraries() -> Iterator[str]:
    for distribution in metadata.distributions():
        if any(map(_is_torch, distribution.requires or ())):
            yield from {file.parts[0].removesuffix(".py") for file in distribution.files or () if file.suffix == ".py"}


def _is_torch(line: str) -> bool:
    try:
        requirement = Requirement(line) if line.startswith(TORCH) else None
    except InvalidRequirement:
        return False
    return requirement is not None and requirement.name == TORCH and "extra" not in str(requirement.marker)
