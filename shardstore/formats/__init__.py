"""Columns to one checked shard and back."""
