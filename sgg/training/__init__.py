"""Executing training stages, from a configuration to a run directory."""
