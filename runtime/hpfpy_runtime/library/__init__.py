"""Calls of NumPy, SciPy and LAPACK on distributed arrays: the libraries do the local work."""
