"""Rank programs: what one rank does, as a value that can be run, verified and printed."""
