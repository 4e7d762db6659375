"""`porttool shim`: a tiny distribution called torch, which satisfies installers and turns the hook on when imported."""

import base64
import csv
import hashlib
import io
import shutil
import sys
import sysconfig
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

import click

from flowcompat.version import RELEASE

_INSTALLER = "porttool"
_PACKAGE = '''"""Not PyTorch: this makes `import torch` give flowcompat. `porttool shim uninstall` removes it."""

import importlib
import sys

import mock_torch

del sys.modules["torch"]
mock_torch.enable()
importlib.import_module("torch")
'''


@click.group()
def shim() -> None:
    """Make flowcompat this virtual environment's torch, for pip and for plain `python`."""


@shim.command()
def install() -> None:
    """Install the shim, or bring it up to date."""
    if sys.prefix == sys.base_prefix and not Path(sys.prefix, "conda-meta").exists():
        raise click.ClickException(f"{sys.prefix} is not a virtual environment. Make one with `python -m venv`.")
    if real := _real_torch():
        raise click.ClickException(f"real PyTorch is installed at {real}. Uninstall it first, or use `porttool run`.")
    _remove()
    try:
        for name, text in _files().items():
            path = _site() / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text.encode())
    except OSError as error:
        _remove()
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from None
    click.echo(f"Installed the shim as torch {RELEASE} in {_site()}.")


@shim.command()
def uninstall() -> None:
    """Remove the shim. Real PyTorch is never touched."""
    click.echo("Removed the shim." if _remove() else "The shim is not installed.")


@shim.command()
def status() -> None:
    """Say what `import torch` gives. The status is 0 if that is the shim, and 1 otherwise."""
    real, records = _real_torch(), _records()
    if real:
        click.echo(f"The shim is not in use: real PyTorch is installed at {real}.")
    elif records and _is_our_package():
        click.echo(f"The shim is installed as torch {metadata.PathDistribution(records[0]).version} in {_site()}.")
    else:
        click.echo("The shim is not installed.")
    click.get_current_context().exit(0 if records and _is_our_package() and not real else 1)


def _site() -> Path:
    return Path(sysconfig.get_path("purelib"))


def _records() -> list[Path]:
    folders = _site().glob("torch-*.dist-info")
    return [folder for folder in folders if metadata.PathDistribution(folder).read_text("INSTALLER") == _INSTALLER]


def _is_our_package() -> bool:
    source = _site() / "torch" / "__init__.py"
    return source.is_file() and source.read_bytes().startswith(_PACKAGE.partition(":")[0].encode())


def _real_torch() -> str | None:
    # `python -m porttool` puts the current folder on the path, and that is no part of the environment.
    spec = PathFinder.find_spec("torch", [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()])
    if spec and spec.origin and not (Path(spec.origin).parent == _site() / "torch" and _is_our_package()):
        return str(Path(spec.origin).parent)
    others = (each for each in metadata.distributions(name="torch") if each.files)
    return next((str(each.locate_file("")) for each in others if each.read_text("INSTALLER") != _INSTALLER), None)


def _files() -> dict[str, str]:
    record = f"torch-{RELEASE}.dist-info"
    summary = "Not PyTorch: makes `import torch` give flowcompat"
    files = {
        f"{record}/INSTALLER": _INSTALLER,
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {RELEASE}\nSummary: {summary}\n",
        f"{record}/WHEEL": f"Wheel-Version: 1.0\nGenerator: {_INSTALLER}\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/top_level.txt": "torch\n",
        "torch/__init__.py": _PACKAGE,
    }
    listing = io.StringIO()
    rows = [(name, _digest(text), len(text.encode())) for name, text in files.items()]
    csv.writer(listing).writerows([*rows, (f"{record}/RECORD", "", "")])
    return files | {f"{record}/RECORD": listing.getvalue()}


def _digest(text: str) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def _remove() -> bool:
    folders = _records() + ([_site() / "torch"] if _is_our_package() else [])
    try:
        for folder in folders:
            shutil.rmtree(folder)
    except OSError as error:
        raise click.ClickException(f"cannot remove {error.filename}: {error.strerror}") from None
    return bool(folders)
