"""The benchmark suite: kernels, their peers, and the harness behind `hpfpy bench`."""
