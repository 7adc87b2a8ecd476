"""The batched tensors that pass along the data path."""
