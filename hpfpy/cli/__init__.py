"""The `hpfpy` command."""
