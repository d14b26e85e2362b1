"""Sources to a store."""
