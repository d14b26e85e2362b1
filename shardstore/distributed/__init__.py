"""This rank, and what ranks do together."""
