"""Sketch recognisers, which share the trainer, run directories and results of the other models."""
