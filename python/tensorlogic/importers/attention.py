"""What a causal mask spares a fused attention kernel."""


def masked_flops(flops: int, queries: int, keys: int, past: int = 0) -> int:
    """Query `i` sees the `past` keys and `i + 1` more. `keys` counts them all."""
    rising = max(0, min(queries, keys - past))
    seen = rising * past + rising * (rising + 1) // 2 + (queries - rising) * keys
    return flops - flops * seen // (queries * keys) if queries * keys else 0
