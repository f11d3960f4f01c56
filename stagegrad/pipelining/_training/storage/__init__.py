"""Loading and saving the weights that the ranks hold between them."""
