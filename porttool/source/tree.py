"""Which files belong to a code base, and working through them on every core."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import click
from pathspec import GitIgnoreSpec
from tqdm import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")
Rules = list[tuple[Path, GitIgnoreSpec]]

_SOURCE_SUFFIXES = {".py", ".pyi", ".ipynb"}
_SKIPPED_FOLDERS = {".git", ".hg", ".svn", ".ipynb_checkpoints", "__pycache__", "node_modules", "site-packages"}
_FEW_JOBS = 16  # below this, starting processes costs more than it saves
_RECURSION_LIMIT = 10_000  # a long chain of operators or `elif`s is a deep tree

paths_argument = click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
exclude_option = click.option(
    "--exclude", multiple=True, metavar="PATTERN", help="Skip what this .gitignore pattern matches. Repeatable."
)


def is_source(path: Path) -> bool:
    """Whether `path` is a Python file or notebook. Links are not: what they name is found by itself, or is outside."""
    return path.suffix.lower() in _SOURCE_SUFFIXES and not path.is_symlink() and path.is_file()


def find_files(paths: Sequence[Path], exclude: Sequence[str] = ()) -> list[Path]:
    """Each file and link under `paths`, apart from virtual environments and what git ignores or `exclude` matches."""
    try:
        excluded = GitIgnoreSpec.from_lines(exclude)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--exclude") from None
    found: list[Path] = []
    for path in map(Path.resolve, paths):
        folder = path if path.is_dir() else path.parent
        # A pattern may be written from the current folder or from the one that is named.
        exclusions = [(base, excluded) for base in (Path.cwd(), folder) if path.is_relative_to(base)]
        if path.is_dir():
            found += _walk(path, _inherited_rules(path), exclusions)
        elif not _matches(exclusions, path):
            found.append(path)
    return list(dict.fromkeys(found))


def shown(path: Path) -> str:
    """`path` as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def in_parallel(function: Callable[[Job], Result], jobs: Sequence[Job], title: str) -> list[Result]:
    """`function` of each job, from a process for each core, with a progress bar on a terminal."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if len(jobs) < _FEW_JOBS or cores == 1:
        _allow_deep_trees()
        return _collect(map(function, jobs), len(jobs), title)
    pool = ProcessPoolExecutor(cores, initializer=_allow_deep_trees)
    try:
        return _collect(pool.map(function, jobs, chunksize=4), len(jobs), title)
    finally:
        pool.shutdown(cancel_futures=True)


def _collect(results: Iterator[Result], total: int, title: str) -> list[Result]:
    return list(tqdm(results, desc=title, total=total, unit="file", disable=None, leave=False))


def _allow_deep_trees() -> None:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))


def _walk(folder: Path, rules: Rules, exclusions: Rules) -> Iterator[Path]:
    rules = rules + _rules_of(folder)
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise click.UsageError(f"cannot list {shown(folder)}: {error.strerror}. Skip it with --exclude.") from None
    for path in entries:
        if _matches(rules, path) or _matches(exclusions, path):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and path.name not in _SKIPPED_FOLDERS and not _is_environment(path):
            yield from _walk(path, rules, exclusions)


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _rules_of(folder: Path) -> Rules:
    files = [file for file in (folder / ".git/info/exclude", folder / ".gitignore") if os.path.isfile(file)]
    texts = [file.read_text("utf-8-sig", "surrogateescape") for file in files]
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))) for text in texts]


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False  # git lets it match nothing
    return True


def _inherited_rules(root: Path) -> Rules:
    """The rules from above `root` in its repository, except any that hide `root` itself: the user asked for it."""
    rules: Rules = []
    for folder in (root, *root.parents):
        if folder != root:
            rules = [rule for rule in _rules_of(folder) if not _matches([rule], root)] + rules
        if (folder / ".git").exists():
            return rules
    return []


def _matches(rules: Rules, path: Path) -> bool:
    ending = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + ending).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
