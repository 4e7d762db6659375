"""The command and its two forms of report."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from porttool.check.engine import KEYWORD, MISSING, UNSUPPORTED
from porttool.check.usage import Finding, examine
from porttool.source.documents import SourceError, describe_failure
from porttool.source.tree import exclude_option, find_files, in_parallel, is_source, paths_argument, shown

_MESSAGES = {
    MISSING: "{name} is missing",
    UNSUPPORTED: "{name} can be imported, but not used",
    KEYWORD: "{name} has no keyword argument '{keyword}'",
}


@click.command()
@paths_argument
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@exclude_option
def check(paths: Sequence[Path], as_json: bool, exclude: list[str]) -> None:
    """List the torch names and keyword arguments that the code uses and flowcompat lacks.

    Nothing is changed, and the code is not run. The status is 2 if a file could not be read, else 1 if anything is
    lacking, else 0.
    """
    sources = list(filter(is_source, find_files(paths, exclude)))
    if not sources:
        raise click.UsageError("There is no .py, .pyi or .ipynb file to check.")
    used: set[str] = set()
    findings: list[dict[str, Any]] = []
    errors = []
    for file, (names, found, error) in zip(sources, in_parallel(_examine, sources, "Checking")):
        used |= names
        findings += [{"file": shown(file), **asdict(each)} for each in found]
        errors += [shown(file) + error] if error else []
    counts = Counter(map(_message, findings))
    summary = {"files": len(sources), "names_used": len(used), "lacking": len(counts), "places": len(findings)}
    if as_json:
        click.echo(json.dumps({"findings": findings, "errors": errors, "summary": summary}, indent=2))
    else:
        click.echo("\n".join(_render(findings, counts, errors, summary)))
    click.get_current_context().exit(2 if errors else int(bool(findings)))


def _examine(path: Path) -> tuple[set[str], list[Finding], str]:
    try:
        return *examine(path), ""
    except (OSError, SourceError, RecursionError) as error:
        return set(), [], describe_failure(error)


def _message(finding: dict[str, Any]) -> str:
    return _MESSAGES[finding["kind"]].format(**finding)


def _render(
    findings: list[dict[str, Any]], counts: Counter[str], errors: list[str], summary: dict[str, int]
) -> Iterator[str]:
    for each in findings:
        cell = f":cell {each['cell']}" if each["cell"] else ""
        yield f"{each['file']}{cell}:{each['line']}:{each['column']}: {_message(each)}"
    if len(counts) < len(findings):
        yield "\nMost often:"
        yield from (f"{count:7,}  {message}" for message, count in counts.most_common(10))
    yield from (f"error: {error}" for error in errors)
    verdict = "{lacking:,} lacking, in {places:,} places" if findings else "nothing lacking"
    yield ("{files:,} files use {names_used:,} torch names: " + verdict + ".").format(**summary)
