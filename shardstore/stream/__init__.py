"""A plan to batches, in bounded memory."""
