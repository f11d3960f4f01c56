"""The loop around a step: batches, losses, random streams, ties, saving and loading."""
