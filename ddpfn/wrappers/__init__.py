"""A user's wrapper, such as DDP, as an engine for a pass."""
