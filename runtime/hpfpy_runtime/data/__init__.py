"""Distributed arrays: who owns what, and how it moves."""
