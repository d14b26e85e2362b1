"""Which samples each rank gets at each step. Arithmetic only: no I/O."""
