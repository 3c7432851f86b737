"""The hardware: its profile, its costs and its clock."""
