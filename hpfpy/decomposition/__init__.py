"""Where data and computation live."""
