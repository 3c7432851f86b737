"""From source text to the typed IR."""
