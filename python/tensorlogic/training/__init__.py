"""Training: a step is recorded without weights, the core plans it, and a `Recipe` applies it."""
