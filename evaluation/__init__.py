"""Protocols, the metric kernel, prediction files, results and tables. No torch."""
