"""Small things that know nothing of stores."""
