"""Graph types, vocabularies, the dataset store and importers. Does not import torch."""
