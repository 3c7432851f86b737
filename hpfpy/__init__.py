"""A parallelizing compiler from serial NumPy to mpi4py and C."""
