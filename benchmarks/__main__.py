"""Runs the benchmarks, and prints Markdown tables. A ratio is PyTorch's time over ours, so above 1 is faster."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import ops
from benchmarks.measure import CASES


def _measured(name: str, engine: str, device: str) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.measure", name, engine, device], capture_output=True, text=True
    )
    if done.returncode:
        raise click.ClickException(f"{name} failed on {engine}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _time_models(names: list[str], device: str) -> dict[str, float]:
    click.echo(
        "| Case | Ratio | PyTorch, ms | Ours, ms | First result, s | Peak memory, MiB |\n|---|--:|--:|--:|--:|--:|"
    )
    ratios = {}
    for name in names:
        theirs, ours = (_measured(name, engine, device) for engine in ("torch", "flowcompat"))
        want, got = np.array(theirs["sample"]), np.array(ours["sample"])
        if not np.abs(got - want).max() <= (5e-2 if "bfloat16" in name else 2e-3) * np.abs(want).max():
            raise click.ClickException(f"{name}: the result differs from PyTorch's")
        ratios[name] = theirs["step"] / ours["step"]
        click.echo(
            f"| {name} | {ratios[name]:.2f} | {theirs['step'] * 1e3:.4g} | {ours['step'] * 1e3:.4g} "
            f"| {theirs['first']:.1f} / {ours['first']:.1f} | {theirs['memory']:.0f} / {ours['memory']:.0f} |"
        )
    click.echo(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}\n")
    return ratios


def _time_ops(names: list[str], device: str) -> None:
    click.echo("| Op | Small | Small, transposed | Large | Large, transposed |\n|---|--:|--:|--:|--:|")
    for name, pairs in ops.sweep(names, device):
        click.echo(f"| {name} | {' | '.join(f'{theirs / ours:.2f} ({ours * 1e6:.0f} us)' for theirs, ours in pairs)} |")


def draw(ratios: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    ordered = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure = Figure((7, 0.6 + 0.22 * len(ordered)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ordered.values()]
    axes.bar_label(axes.barh(list(ordered), list(ordered.values()), color=colours), fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed, as a multiple of PyTorch's", ymargin=0.01, xmargin=0.1)
    figure.savefig(path)


@click.command()
@click.argument("prefixes", nargs=-1)
@click.option("--only", type=click.Choice(["models", "ops"]))
@click.option("--device", default="cpu", show_default=True)
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw the models' ratios to this file.")
def main(prefixes: tuple[str, ...], only: str | None, device: str, chart: Path | None) -> None:
    """Time the models and ops whose names start with one of PREFIXES, or all of them."""
    models = [name for name in CASES if name.startswith(prefixes or "") and only != "ops"]
    single = [name for name in ops.OPS if name.startswith(prefixes or "") and only != "models"]
    if not models and not single:
        raise click.UsageError(f"nothing matches. There are: {', '.join([*CASES, *ops.OPS])}")
    if models:
        ratios = _time_models(models, device)
        if chart:
            draw(ratios, chart)
    if single:
        _time_ops(single, device)


if __name__ == "__main__":
    main()
