"""What each rank of `hpfpy run` executes: `python -P -m hpfpy_runtime FILE [ARGS...]`."""

import sys

from hpfpy_runtime.calls.script import launch

if __name__ == "__main__":
    launch(*sys.argv[1:])
