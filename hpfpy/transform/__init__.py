"""Loop transformations: fusion, interchange, tiles, and shaping loops for the vectorizer."""
