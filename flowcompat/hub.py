"""Downloading weights and model repositories into torch's cache, which the two share."""

import builtins
import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlparse
from urllib.request import Request, urlopen

import flowcompat as flow
from flowcompat._compat.modules import module_getattr

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # published weights have the start of their SHA-256 in their name

_GITHUB = "https://github.com"
_REPOSITORY = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(?::(?P<ref>[^\\]+))?")
_TRUSTED_OWNERS = ("facebookincubator", "facebookresearch", "fairinternal", "pytorch")
_chosen_dir: str | None = None


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def get_dir() -> str:
    """The folder for downloads."""
    return _chosen_dir or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose the folder for downloads."""
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Download a file. `dst` appears only once it is whole, and has a SHA-256 that starts with `hash_prefix`."""
    from tqdm import tqdm  # libraries import this module long before they download anything

    target, digest = Path(dst).expanduser(), hashlib.sha256()
    with (
        urlopen(Request(url, headers={"User-Agent": "flowcompat.hub"})) as response,
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
    ):
        partial = Path(scratch, target.name)
        size = int(response.headers.get("Content-Length", 0)) or None
        with partial.open("wb") as file, tqdm(total=size, disable=not progress, unit="B", unit_scale=True) as bar:
            while chunk := response.read(1 << 20):
                digest.update(chunk)
                bar.update(file.write(chunk))
        if size and partial.stat().st_size != size:
            raise RuntimeError(f"the download of {url} ended after {partial.stat().st_size} of {size} bytes")
        if hash_prefix and not digest.hexdigest().startswith(hash_prefix):
            raise RuntimeError(f'invalid hash value (expected "{hash_prefix}", got "{digest.hexdigest()}")')
        partial.replace(target)


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Load a checkpoint, downloading it unless it is in the cache. By default no code in it is run."""
    path = Path(model_dir or Path(get_dir(), "checkpoints"), file_name or Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        named_hash = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, path, named_hash[1] if named_hash else None, progress)
    return flow.load(path, map_location=map_location, weights_only=weights_only)


def load(
    repo_or_dir: str,
    model: str,
    *args: Any,
    source: str = "github",
    trust_repo: bool | str | None = "check",
    force_reload: bool = False,
    verbose: bool = True,
    skip_validation: bool = False,
    **kwargs: Any,
) -> Any:
    """Call the function `model` in the hubconf.py of a folder, or of the repository `owner/name[:ref]`."""
    if source.lower() not in ("github", "local"):
        raise ValueError(f'Unknown source: "{source}". Allowed values: "github" | "local".')
    is_local = source.lower() == "local"
    folder = Path(repo_or_dir) if is_local else _fetch(repo_or_dir, force_reload, skip_validation, trust_repo, verbose)
    with _hubconf(folder) as hubconf:
        return _entry_point(hubconf, model)(*args, **kwargs)


def list(
    github: str,
    force_reload: bool = False,
    skip_validation: bool = False,
    trust_repo: bool | str | None = "check",
    verbose: bool = True,
) -> builtins.list[str]:
    """The models that a repository offers."""
    with _hubconf(_fetch(github, force_reload, skip_validation, trust_repo, verbose)) as hubconf:
        return sorted(name for name, value in vars(hubconf).items() if callable(value) and not name.startswith("_"))


def help(
    github: str,
    model: str,
    force_reload: bool = False,
    skip_validation: bool = False,
    trust_repo: bool | str | None = "check",
) -> str | None:
    """The docstring of one of a repository's models."""
    with _hubconf(_fetch(github, force_reload, skip_validation, trust_repo, verbose=True)) as hubconf:
        return _entry_point(hubconf, model).__doc__


def _fetch(github: str, force_reload: bool, skip_validation: bool, trust: bool | str | None, verbose: bool) -> Path:
    """The folder with a repository's files."""
    parts = _REPOSITORY.fullmatch(github)
    if parts is None or ".." in github:
        raise ValueError(f"expected a repository as 'owner/name' or 'owner/name:ref', got {github!r}")
    owner, name = parts["owner"], parts["name"]
    refs = [parts["ref"]] if parts["ref"] else ["main", "master"]
    folders = {ref: Path(get_dir(), f"{owner}_{name}_{ref.replace('/', '_')}") for ref in refs}
    for folder in folders.values():
        if folder.is_dir() and not force_reload:
            if verbose:
                print(f"Using cache found in {folder}", file=sys.stderr)
            return folder
    _require_trust(owner, name, trust)
    # GitHub serves a fork's commits under the original's address, but only its own branches and tags under refs/.
    kinds = [""] if skip_validation else ["refs/heads/", "refs/tags/"]
    for ref, folder in folders.items():
        for kind in kinds:
            try:
                _unpack(f"{_GITHUB}/{owner}/{name}/archive/{kind}{quote(ref)}.zip", folder)
            except HTTPError as error:
                if error.code != 404:
                    raise
            else:
                return folder
    raise ValueError(f"Cannot find {' or '.join(refs)} in {owner}/{name}. A commit needs skip_validation=True.")


def _require_trust(owner: str, name: str, trust: bool | str | None) -> None:
    record, key = Path(get_dir(), "trusted_list"), f"{owner}_{name}"
    record.parent.mkdir(parents=True, exist_ok=True)
    known = record.exists() and key in record.read_text().split()
    if trust is not False and (known or owner in _TRUSTED_OWNERS):
        return
    question = f"Loading from {owner}/{name} runs its code on this machine. Do you trust it (y/N)? "
    if trust is not True and input(question).strip().lower() not in ("y", "yes"):
        raise RuntimeError(f"Untrusted repository: {owner}/{name}")
    if not known:
        with record.open("a") as file:
            print(key, file=file)


def _unpack(url: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive, files = Path(scratch, "archive.zip"), Path(scratch, "files")
        download_url_to_file(url, archive, progress=False)
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(files)
        (top,) = files.iterdir()
        shutil.rmtree(folder, ignore_errors=True)
        top.rename(folder)


@contextlib.contextmanager
def _hubconf(folder: Path) -> Iterator[ModuleType]:
    """A repository's hubconf.py, with its other modules importable for the block. It is written for torch."""
    spec: Any = importlib.util.spec_from_file_location("hubconf", folder / "hubconf.py")
    hubconf = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(folder))
    try:
        with flow.mock_torch.enable():
            spec.loader.exec_module(hubconf)
            missing = [name for name in getattr(hubconf, "dependencies", ()) if not importlib.util.find_spec(name)]
            if missing:
                raise RuntimeError(f"Missing dependencies: {', '.join(missing)}")
            yield hubconf
    finally:
        sys.path.remove(str(folder))


def _entry_point(hubconf: ModuleType, model: str) -> Callable[..., Any]:
    function = getattr(hubconf, model, None)
    if not callable(function):
        raise RuntimeError(f"Cannot find callable {model} in hubconf")
    return function


__getattr__ = module_getattr(__name__)
