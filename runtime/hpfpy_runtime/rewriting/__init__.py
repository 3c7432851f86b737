"""Rewriting the user's Python, so that stretches can replace parts of it and every hand-over is seen."""
