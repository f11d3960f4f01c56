"""Measures on all ranks, and agrees on a schedule."""
