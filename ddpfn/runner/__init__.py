"""The loop, launching, and failure reports."""
