"""In which order loops and tasks run."""
