"""The `hpfpy` command: finds the subcommand, and turns a user's mistakes into messages."""

import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

# Each lives in the module of its name, which is imported only when it is needed.
COMMANDS = {
    "build": "Compile a .hpy file to a Python module and a C library.",
    "run": "Build what is stale, and run a program on several ranks.",
    "explain": "Show how each line will run, and what it will cost.",
    "predict": "Predict the time on any number of ranks of a machine.",
    "emit": "Write one call as a plain mpi4py module.",
    "calibrate": "Measure this machine's ranks and links.",
    "bench": "Run the benchmark suite.",
    "doctor": "Check the MPI library, its launcher and the C compiler.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            from hpfpy.diagnostics import did_you_mean

            hint = did_you_mean(cmd_name, COMMANDS)
            if cmd_name.endswith((".hpy", ".py")):
                hint = f"did you mean `hpfpy run {cmd_name}`?"
            if hint and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}; {hint}")
            return None
        command: click.Command = getattr(importlib.import_module(f"hpfpy.cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hpfpy", message="hpfpy %(version)s")
def hpfpy() -> None:
    """Compile serial NumPy programs to mpi4py and C, and run them on many ranks."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line. Whatever the user can put right exits 1 with a message, not a traceback."""
    try:
        status = hpfpy.main(arguments, prog_name="hpfpy", standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        error.show()
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"hpfpy: error: {place}{error.strerror or error}")
    except Exception as error:
        # hpfpy's own errors render themselves. Importing their classes would slow every start.
        if not (hasattr(error, "render") and type(error).__module__.startswith("hpfpy")):
            raise
        sys.exit(error.render().rstrip("\n"))
    sys.exit(status if isinstance(status, int) else 0)
