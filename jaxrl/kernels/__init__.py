"""The heavy operations: attention, matrix products, and the log-probabilities and KL over the vocabulary."""
