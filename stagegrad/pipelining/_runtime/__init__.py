"""Runs a program on `torch.distributed`: messages, peers and failure."""
