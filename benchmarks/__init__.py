"""The benchmark suite behind `hpfpy bench`."""
