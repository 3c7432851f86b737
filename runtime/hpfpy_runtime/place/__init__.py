"""Who computes what: the partition of each launch, and the layouts of its buffers."""
