"""Run directories: their metadata, loading and evaluation."""
