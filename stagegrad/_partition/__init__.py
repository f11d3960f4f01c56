"""A model as layers, and trial runs that leave no trace."""
