"""From what the user names to a list of sources."""
