"""A manifest and its shards: committing, opening and reading."""
