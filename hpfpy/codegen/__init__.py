"""From the planned program to Python and C."""
