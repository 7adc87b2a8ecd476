"""Detectors, relation models and recognisers, and the registry that names them."""
