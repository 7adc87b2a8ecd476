"""Drawings of graphs, and plots of datasets."""
