"""The intermediate representation: immutable data, and ways to walk it."""
