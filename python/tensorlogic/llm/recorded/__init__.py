"""Planning from a recording of a model's own `generate()`, as Transformers runs it."""
