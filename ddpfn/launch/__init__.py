"""Run a function on each rank, and report how it ended. Nothing here knows of training."""
