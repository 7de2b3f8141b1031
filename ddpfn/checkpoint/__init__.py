"""The saved format, which docs/checkpoint-format.md describes."""
