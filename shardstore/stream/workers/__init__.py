"""Processes that make batches."""
