"""The values of symbolic evaluation, and the builder that emits IR for them."""
