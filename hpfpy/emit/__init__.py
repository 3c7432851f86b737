"""`hpfpy emit`: one call of a function as a plain mpi4py module."""
