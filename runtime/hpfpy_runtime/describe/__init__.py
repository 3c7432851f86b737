"""What a kernel touches: its positions, and the elements that each of them reads and writes."""
