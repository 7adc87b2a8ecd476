"""Metrics, computed as reductions of the kernel's ranks."""
