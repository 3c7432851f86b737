"""Python text to `ast` nodes, through Lark."""
