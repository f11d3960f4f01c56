"""The output layer and its cross-entropy, in slices of the vocabulary."""
