"""Samples to a batch."""
