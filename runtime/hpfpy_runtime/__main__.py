"""What each rank of `hpfpy run` executes: `python -P -m hpfpy_runtime FILE [ARGS...]`."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # Imports leave no garbage.
    from hpfpy_runtime.calls.script import launch

    gc.freeze()
    gc.enable()
    launch(*sys.argv[1:])
