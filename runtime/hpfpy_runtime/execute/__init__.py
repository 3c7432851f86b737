"""Running rank programs: the queue of launches, and the executor."""
