"""One sample to nodes and leaves, and back."""
