"""Running compiled regions over distributed buffers."""
