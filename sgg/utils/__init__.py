"""Devices, process groups, logging and weight files."""
