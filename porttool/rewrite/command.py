"""The command: which files are ported, where the results go, and the report."""

import difflib
import fnmatch
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from porttool.rewrite.porting import port
from porttool.rewrite.project import ALIASES, ENGINE, TORCH, Surroundings, survey
from porttool.source.documents import SourceError, describe_failure
from porttool.source.tree import exclude_option, find_files, in_parallel, is_source, paths_argument, shown

_MANIFESTS = ["*requirements*.txt", "*requirements*.in", "pyproject.toml", "setup.py", "setup.cfg", "environment.y*ml"]


@dataclass(frozen=True)
class _Job:
    path: Path
    target: Path | None  # None to write nothing
    surroundings: Surroundings
    keep_name: bool
    reverse: bool
    diff: bool


@dataclass
class _Outcome:
    changed: bool = False
    notes: list[str] = field(default_factory=list)
    error: str = ""
    diff: bytes = b""


@click.command()
@paths_argument
@click.option("--keep-name", is_flag=True, help="Change only the imports: `import flowcompat as torch`.")
@click.option("--reverse", is_flag=True, help="Port from flowcompat back to PyTorch.")
@click.option("--diff", is_flag=True, help="Print the changes as a patch, and write nothing.")
@click.option("--check", is_flag=True, help="List the files that would change, and write nothing.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Port a copy, in this new folder.")
@exclude_option
def rewrite(
    paths: Sequence[Path], keep_name: bool, reverse: bool, diff: bool, check: bool, out: Path | None, exclude: list[str]
) -> None:
    """Port .py, .pyi and .ipynb files from PyTorch to flowcompat, in place.

    The status is 2 if a file could not be ported, else 1 if --check or --diff found changes to make, else 0.
    """
    dry = diff or check
    if out and dry:
        raise click.UsageError("--out writes files, so it cannot go with --check or --diff.")
    files = find_files(paths, exclude)
    sources = [file for file in files if is_source(file)]
    for path in map(Path.resolve, paths):
        if path in files and not is_source(path) and not _is_manifest(path):
            raise click.UsageError(f"{shown(path)} is not a .py, .pyi or .ipynb file.")
    targets = _copy(paths, files, out) if out else {file: file for file in files}
    surroundings = survey(sources, _readers(paths, sources, exclude), ALIASES if reverse else [TORCH])
    jobs = [
        _Job(file, None if dry else targets[file], surroundings[file], keep_name, reverse, diff) for file in sources
    ]
    outcomes = in_parallel(_do, jobs, "Porting")

    for file, outcome in zip(sources, outcomes):
        click.echo(outcome.diff, nl=False)
        if check and outcome.changed:
            click.echo(f"Would port {shown(file)}", err=diff)
        for note in outcome.notes:
            click.echo(f"{shown(file)}: {note}", err=True)
    errors = [f"error: {shown(file)}{outcome.error}" for file, outcome in zip(sources, outcomes) if outcome.error]
    changed = sum(outcome.changed for outcome in outcomes)
    summary = f"{changed:,} of {len(sources):,} files {'would be ported' if dry else 'ported'}"
    summary += f"; {len(errors):,} left alone because of errors." if errors else "."
    click.echo("\n".join([*_requirement_notes(files, reverse), *errors, summary]), err=True)
    click.get_current_context().exit(2 if errors else int(dry and changed > 0))


def _readers(paths: Sequence[Path], sources: list[Path], exclude: Sequence[str]) -> list[Path]:
    """The files that may import from `sources`: also the excluded ones, and those beside a file named alone."""
    neighbours = [file for path in paths if path.is_file() for file in path.resolve().parent.glob("*.py")]
    return list({*neighbours, *(filter(is_source, find_files(paths)) if exclude else sources)})


def _copy(paths: Sequence[Path], files: list[Path], out: Path) -> dict[Path, Path]:
    base = os.path.commonpath([path if path.is_dir() else path.parent for path in map(Path.resolve, paths)])
    targets = {file: out / file.relative_to(base) for file in files}
    try:
        if out.exists() and any(out.iterdir()):
            raise click.UsageError(f"--out needs a new or empty folder, and {out} has files in it.")
        for file, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, target, follow_symlinks=False)
    except OSError as error:
        raise click.UsageError(f"cannot copy to {out}: {error}") from None
    return targets


def _do(job: _Job) -> _Outcome:
    try:
        data = job.path.read_bytes()
        ported = port(job.path, data, job.surroundings, keep_name=job.keep_name, reverse=job.reverse)
        if ported.data != data and job.target:
            _replace(job.target, ported.data)
    except (OSError, SourceError, RecursionError) as error:
        return _Outcome(error=describe_failure(error))
    return _Outcome(ported.data != data, ported.notes, diff=_diff(job.path, data, ported.data) if job.diff else b"")


def _replace(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".porttool-") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, draft)
        draft.replace(path)


def _diff(path: Path, old: bytes, new: bytes) -> bytes:
    name = os.fsencode(shown(path))
    lines = difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), name, name)
    return b"".join(
        line if line.endswith((b"\n", b"\r")) else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _is_manifest(file: Path) -> bool:
    in_folder = file.parent.name == "requirements" and file.suffix in (".txt", ".in")
    return in_folder or any(fnmatch.fnmatch(file.name, pattern) for pattern in _MANIFESTS)


def _requirement_notes(files: list[Path], reverse: bool) -> Iterator[str]:
    old, new = (ENGINE, TORCH) if reverse else (TORCH, ENGINE)
    requirement = re.compile(rf"""(?:^[\s-]*|["'])(?:py)?{old}\s*(?:[<>=!~;@\["'#]|$)""", re.IGNORECASE)
    for file in files:
        if _is_manifest(file) and not file.is_symlink() and os.access(file, os.R_OK):
            for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
                if requirement.search(line.partition("#")[0]):
                    yield f"{shown(file)}:{number}: requires {old}; change that to {new}"
