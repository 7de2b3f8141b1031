"""The training loop, which every rank runs."""
