"""A `TrainState`, the working copy that it is bound to, and its update."""
