"""Detectors: they find boxes in a photo, and describe given ones."""
