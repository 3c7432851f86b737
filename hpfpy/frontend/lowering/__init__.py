"""Lowering Python statements to the IR, by symbolic evaluation."""
