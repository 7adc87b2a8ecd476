"""The pairwise model, and the interface of the predicate heads that it wraps."""
