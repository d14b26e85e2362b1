"""Planned loads, and the buffers and threads that run them."""
