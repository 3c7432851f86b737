"""Calls into compiled functions, and out of them into Python."""
