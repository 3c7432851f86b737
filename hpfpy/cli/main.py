"""The `hpfpy` command: finds the subcommand, and turns a user's mistakes into messages."""

import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from hpfpy.codegen.toolchain import ToolchainError
from hpfpy.diagnostics import CompileError
from hpfpy_runtime.machine.profile import ProfileError

# Each is "module:attribute" of a Click command, imported only when it is needed.
COMMANDS = {
    "build": "hpfpy.cli.build:build",
    "run": "hpfpy.cli.run:run",
    "explain": "hpfpy.cli.explain:explain",
    "predict": "hpfpy.cli.predict:predict",
    "calibrate": "hpfpy.cli.calibrate:calibrate",
    "bench": "hpfpy.cli.bench:bench",
    "doctor": "hpfpy.cli.doctor:doctor",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute = COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(module), attribute)
        return command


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
    except (CompileError, ToolchainError) as error:
        sys.exit(error.render().rstrip("\n"))
    except ProfileError as error:
        sys.exit(f"hpfpy: error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"hpfpy: error: {place}{error.strerror or error}")
    sys.exit(status if isinstance(status, int) else 0)
