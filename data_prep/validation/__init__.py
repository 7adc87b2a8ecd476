"""Checks of datasets, and size limits."""
