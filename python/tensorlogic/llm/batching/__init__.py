"""A serving engine's view of a model: its kernels, its parallel sizes and its paged KV cache."""
