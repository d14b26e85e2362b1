"""An unpickler that runs nothing but the constructors in this package, which make light values."""
