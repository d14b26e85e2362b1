"""Which epoch comes next and how far it has come, across passes and processes."""
