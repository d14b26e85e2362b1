"""The orders in which an epoch can give the samples, one in each file."""
