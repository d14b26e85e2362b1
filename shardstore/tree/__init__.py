"""Samples to columns and back."""
