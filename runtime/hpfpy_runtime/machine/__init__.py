"""What the runtime knows about the hardware: its profile, the cost model and the global clock."""
