"""What may run in parallel, and what must not."""
