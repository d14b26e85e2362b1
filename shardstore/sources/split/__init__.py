"""One object of a source to its samples."""
