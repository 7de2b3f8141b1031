"""One pass over a global batch: forward, count, backward, sum."""
