"""The MPI job: its ranks, its counters and how it ends."""
