"""`python -m hpfpy` is the `hpfpy` command."""

from hpfpy.cli.main import main

if __name__ == "__main__":
    main()
