"""What the compiler decided, for people to read."""
