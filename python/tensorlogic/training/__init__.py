"""Training: a step is recorded without weights, the core plans it, and a recipe hands it over."""
