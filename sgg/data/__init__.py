"""The sampler, the dataset, the data loader and the feature cache."""
