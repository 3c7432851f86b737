"""HPF directives: their syntax, and the statements that they belong to."""
