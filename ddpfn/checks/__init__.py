"""Experiments that show whether a split gives the answer of one process."""
