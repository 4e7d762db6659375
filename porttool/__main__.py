"""The command line."""

import importlib

import click

# Each is the click command of that name in the module of that name.
COMMANDS = ["run", "rewrite", "check", "compare", "shim", "inspect", "diff", "convert"]


class _LazyGroup(click.Group):
    """Imports only the command that is asked for, so that `porttool run` starts quickly and loads nothing else."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"porttool.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None


@click.group(cls=_LazyGroup)
@click.version_option(package_name="flowcompat")
def main() -> None:
    """Run PyTorch programs on flowcompat, and work with their source and checkpoints."""


if __name__ == "__main__":
    main(prog_name="porttool")
