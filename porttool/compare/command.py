"""The command: one run on each engine, in processes of their own."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from mock_torch import hooked_environment
from porttool.compare.page import render_page
from porttool.compare.recording import Recording, load
from porttool.compare.verdict import describe, pair

_EXISTING = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW = click.Path(dir_okay=False, writable=True, path_type=Path)
_DEFAULT_LIMIT = 10_000
_NO_TORCH = "real PyTorch is not installed here. Use --record FILE where it is, and --against FILE here."


class _CannotCompare(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("script", type=_EXISTING)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--record", type=_NEW, help="Only run on PyTorch, and save what it did.")
@click.option("--against", type=_EXISTING, help="Only run on flowcompat, and compare with this recording.")
@click.option("--html", type=_NEW, help="Also write a page with a plot of the error by layer.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="For torch, numpy and random.  [default: 0]")
@click.option("--limit", type=click.IntRange(1), help=f"How many tensors to record.  [default: {_DEFAULT_LIMIT}]")
@click.option("--rtol", type=click.FloatRange(0), help="The error allowed, as a fraction of a tensor's largest value.")
@click.option("--atol", type=click.FloatRange(0), help="The error allowed on top of that.")
def compare(
    script: Path,
    args: tuple[str, ...],
    record: Path | None,
    against: Path | None,
    html: Path | None,
    seed: int | None,
    limit: int | None,
    rtol: float | None,
    atol: float | None,
) -> None:
    """Run SCRIPT on PyTorch and on flowcompat, and name the first module whose output or gradient differs.

    The script's own options go after `--`. The status is 0 if the runs agree, 1 if they differ and 2 if they cannot
    be compared.
    """
    if record and any(option is not None for option in (against, html, rtol, atol)):
        raise click.UsageError("--record compares nothing, so it cannot go with --against, --html, --rtol or --atol.")
    if against and (seed is not None or limit is not None):
        raise click.UsageError("--against takes the seed and the limit from the recording.")
    for path in filter(None, (record, html)):
        if not os.access(path.parent, os.W_OK) or path.resolve() in (script.resolve(), against and against.resolve()):
            raise click.UsageError(f"cannot write {path}: it is an input, or its folder is missing or read-only.")
    command = [str(script), *args]
    reference = _load(against) if against else _run_on_pytorch(command, seed or 0, limit or _DEFAULT_LIMIT)
    if record:
        reference.save(record)
        click.echo(f"Recorded {len(reference.entries):,} tensors on {reference.engine} in {record}.")
        return
    ours = _run(command, reference.seed, reference.limit, hooked_environment(), reference)
    rows = pair(reference, ours, rtol, atol)
    if not rows and not ours.failure:
        raise _CannotCompare("the two runs have no module in common. Is the recording of another program?")
    verdict = list(describe(rows, reference, ours))
    click.echo("\n".join(verdict))
    if html:
        html.write_text(render_page(script.name, verdict, rows), "utf-8")
    click.get_current_context().exit(int(bool(ours.failure) or any(row.differs for row in rows)))


def _load(path: Path) -> Recording:
    try:
        return load(path)
    except ValueError as error:
        raise _CannotCompare(str(error)) from None


def _run_on_pytorch(command: list[str], seed: int, limit: int) -> Recording:
    if importlib.util.find_spec("torch") is None:
        raise _CannotCompare(_NO_TORCH)
    recording = _run(command, seed, limit, dict(os.environ), None)
    if not recording.engine.startswith("PyTorch"):
        raise _CannotCompare(f"`import torch` gives flowcompat, so {_NO_TORCH}")
    if recording.failure:
        raise _CannotCompare(f"the program failed on PyTorch: {recording.failure}")
    if not recording.entries:
        raise _CannotCompare(
            "the program called no torch.nn.Module on PyTorch. If it is ported already, compare the original."
        )
    return recording


def _run(
    command: list[str], seed: int, limit: int, environment: dict[str, str], reference: Recording | None
) -> Recording:
    with tempfile.TemporaryDirectory() as folder:
        out, other = Path(folder, "recording"), Path(folder, "reference")
        if reference:
            reference.save(other)
        settings = [str(out), str(other) if reference else "", str(seed), str(limit)]
        recorder = [sys.executable, "-m", "porttool.compare.recorder", *settings]
        # The order of a set of strings must not differ between the runs. Standard output is kept for the verdict.
        done = subprocess.run([*recorder, *command], env={"PYTHONHASHSEED": str(seed), **environment}, stdout=2)
        if not out.exists():
            raise _CannotCompare(f"the program ended with status {done.returncode}, before it could be recorded.")
        return _load(out)
