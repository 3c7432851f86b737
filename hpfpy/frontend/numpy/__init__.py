"""NumPy in terms of the IR: operators, subscripts, and the prelude of its functions."""
