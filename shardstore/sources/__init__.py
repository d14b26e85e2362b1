"""Legacy files to objects, without running any code that they name."""
