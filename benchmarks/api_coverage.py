"""Write the manual's coverage table: `python -m benchmarks.api_coverage docs/compatibility.md`.

PyTorch supplies the names, and the engine is asked about each, as `porttool check` asks it.
"""

import inspect
import pkgutil
from collections import Counter
from pathlib import Path

import click
import torch

from porttool.check.engine import MISSING, UNSUPPORTED, look_up

START, END = "<!-- coverage: start -->", "<!-- coverage: end -->"
NAMESPACES = """torch torch.Tensor torch.nn torch.nn.functional torch.nn.init torch.nn.utils torch.optim
    torch.optim.lr_scheduler torch.autograd torch.func torch.linalg torch.fft torch.special torch.signal.windows
    torch.distributions torch.utils.data torch.amp torch.cuda torch.jit torch.library torch.hub torch.fx torch.sparse"""


def documented_names(namespace: str) -> list[str]:
    """PyTorch's own public functions, classes and properties in `namespace` that have a docstring."""
    owner = pkgutil.resolve_name(namespace)
    members = {name: getattr(owner, name, None) for name in dir(owner) if not name.startswith("_")}
    return [
        f"{namespace}.{name}"
        for name, value in members.items()
        if (callable(value) or inspect.isdatadescriptor(value))
        and value.__doc__
        and (getattr(value, "__module__", None) or "torch").startswith("torch")
    ]


def table() -> str:
    """The table, in Markdown."""
    lines = [
        f"The public names of PyTorch {torch.__version__.partition('+')[0]} that have a docstring, "
        "counted by `python -m benchmarks.api_coverage docs/compatibility.md`.",
        "Declared names can be imported, but not used.",
        "",
        "| Namespace | In PyTorch | Implemented | Declared | Missing |",
        "|---|--:|--:|--:|--:|",
    ]
    for namespace in NAMESPACES.split():
        counts = Counter(look_up(name).problem for name in documented_names(namespace))
        have = f"{counts[None]} ({100 * counts[None] // counts.total()}%)"
        lines.append(f"| `{namespace}` | {counts.total()} | {have} | {counts[UNSUPPORTED]} | {counts[MISSING]} |")
    return "\n".join(lines)


@click.command()
@click.argument("page", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(page: Path) -> None:
    """Replace what stands between the coverage markers of PAGE."""
    before, _, rest = page.read_text("utf-8").partition(START)
    if END not in rest:
        raise click.ClickException(f"{page} needs a line {START} and, below it, a line {END}.")
    page.write_text(f"{before}{START}\n{table()}\n{END}{rest.partition(END)[2]}", "utf-8")


if __name__ == "__main__":
    main()
