"""Planning a Transformers model's `generate()`, from its config alone.

`models` builds it without weights, and `weights` sizes those. `rehearsal` runs its own code, less
the repeated layers that `layout` finds. `placing` fills the devices, `graphs` gives the planner
each phase to time, and `limits` finds the most that fits. `serving` and `planning` join these.
To shard, `divisible` makes the graphs, `sharded` plans them, and `exports` says how to load them.
"""
