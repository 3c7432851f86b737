"""The planners, each of which gives a rank program."""
