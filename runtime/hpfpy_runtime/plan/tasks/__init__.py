"""Planning nests with dependences as statically scheduled graphs of tiles."""
