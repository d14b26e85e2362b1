"""Exact results over all samples and all ranks."""
